//! Taking what comes on a saga's topic of replies.

use std::sync::Arc;

use ferrybus_core::Message;
use ferrybus_database::Database;
use ferrybus_runtime::{Context, HandlerError, HandlerResult, ResultExt};
use sqlx::Transaction;

use crate::saga::instance::{BY_UID, Locked};
use crate::saga::machine::Input;
use crate::saga::plan::Plan;
use crate::saga::wire::{self, Outcome};

/// The first is the one that new instances get.
pub(super) type Plans = Vec<Arc<Plan>>;

async fn take_timeout<DB: Database>(
    timeout: &Message,
    tx: &mut Transaction<'static, DB>,
    plans: &Plans,
) -> HandlerResult {
    let uid = str::from_utf8(timeout.key().map_or(&[], |key| key)).permanent()?;
    let updated_at: i64 = serde_json::from_slice(timeout.body()).permanent()?;
    let found =
        Locked::find(tx, BY_UID, |statement| statement.text(plans[0].name).text(uid)).await?;
    // Otherwise a reply came first, or this timeout was sent twice.
    let is_current =
        |instance: &Locked| instance.updated_at == updated_at && instance.signal.is_none();
    let Some(mut instance) = found.filter(is_current) else { return Ok(()) };
    Ok(match plans.iter().find(|plan| plan.version == instance.version) {
        Some(plan) => instance.advance(tx, plan, Input::Due).await,
        None => {
            instance.signal = Some(Input::Due);
            instance.remark(tx, "received", "a timeout, for an orchestrator of this version").await
        }
    }?)
}

pub(super) async fn take_reply<DB: Database>(
    _: Message,
    tx: &mut Transaction<'static, DB>,
    cx: Context<Plans>,
) -> HandlerResult {
    let (reply, plans) = (cx.message(), cx.state());
    if reply.event_type() == Some(wire::TIMEOUT_TYPE) {
        return take_timeout(reply, tx, plans).await;
    }
    let Some((outcome, (uid, command))) =
        Outcome::of(reply).zip(reply.causation_id().and_then(wire::split_id))
    else {
        return Err(HandlerError::permanent(
            "a reply needs a `ferrybus.saga` type, and its command's id as its causation id",
        ));
    };
    let json = std::str::from_utf8(reply.body()).permanent()?;
    let found =
        Locked::find(tx, BY_UID, |statement| statement.text(plans[0].name).text(uid)).await?;
    let mut instance =
        found.ok_or("the reply is for a saga that is not in this database").permanent()?;
    let (input, words) = (
        Input::Reply(command, outcome, if json.is_empty() { "null" } else { json }.to_owned()),
        format!("`{}` to command {command}", outcome.name()),
    );
    if outcome == Outcome::Done && instance.machine.is_contradicted_by(command) {
        tracing::error!(
            saga = instance.name,
            uid,
            command,
            "a command was done after an operator answered for it"
        );
        let words = format!("{words}, which an operator had answered; it ends parked, for a check");
        return Ok(instance.remark(tx, "contradicted", &words).await?);
    }
    Ok(match plans.iter().find(|plan| plan.version == instance.version) {
        _ if !instance.machine.awaits(command) => {
            instance.remark(tx, "ignored", &format!("a late or repeated {words}")).await
        }
        Some(plan) => instance.advance(tx, plan, input).await,
        None => {
            instance.signal = Some(input);
            instance
                .remark(tx, "received", &format!("{words}, for an orchestrator of this version"))
                .await
        }
    }?)
}
