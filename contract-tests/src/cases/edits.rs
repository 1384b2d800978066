//! Editing dead letters, and the record of every change.

use std::sync::Mutex;

use ferrybus::adapter::async_trait;
use ferrybus::{Audit, AuditRecord, Error};
use serde_json::{Value, json};

use super::prelude::*;
use super::replay::bury;

cases!("edits":
    an_edited_replay_says_who_changed_it_and_has_a_new_id,
    a_bad_edit_changes_nothing,
    two_editors_never_both_succeed,
    no_change_is_made_without_an_audit_record,
);

const BROKEN: &str = r#"{"cents":"12,50"}"#;
/// Of `BROKEN`.
const SHA_256: &str = "15b0fe200e1990ee118cf3049cfac34aae946a95a7d5eb339e17c84bc45d1ad1";

fn fixed(letter: &ferrybus::DeadLetter, cents: u32) -> Message {
    letter.message().clone().with_payload(format!(r#"{{"cents":{cents}}}"#))
}

async fn an_edited_replay_says_who_changed_it_and_has_a_new_id(t: Fixture) -> Result<()> {
    let original = keyed("a", BROKEN).with_id("first").with_header("kept", "yes");
    let (letters, probe) = (bury(&t, &ORDERS, &[original]).await?, t.probe());
    let (queue, letter) = (t.bus.dead_letters("orders", GROUP).with_operator("ann"), &letters[0]);
    let [same, other] = [1250, 1251].map(|cents| queue.preview_edit(letter, fixed(letter, cents)));
    let sent = queue.replay_edited(letter, fixed(letter, 1250)).await?;
    ensure!(
        sent.id() == same?.id() && sent.id() != other?.id() && sent.id() != Some("first"),
        "{:?}",
        sent.id()
    );

    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    let message = probe.text(r#"{"cents":1250}"#).await?.message;
    ensure_eq!(message, sent);
    ensure_eq!(
        (message.correlation_id(), message.headers().get_str("kept")),
        (Some("first"), Some("yes"))
    );
    let note: Value =
        serde_json::from_slice(message.headers().get("x-ferrybus-edit").context("no note")?)?;
    ensure_eq!(
        json!([note["by"], note["original_id"], note["dead_letter"], note["original_sha256"]]),
        json!(["ann", "first", letter.id(), SHA_256])
    );
    ensure!(note["at"].is_string() && queue.list().await?.is_empty());
    Ok(())
}

async fn a_bad_edit_changes_nothing(t: Fixture) -> Result<()> {
    let (letters, queue) =
        (bury(&t, &JOBS, &[Message::new(BROKEN)]).await?, t.bus.dead_letters("jobs", GROUP));
    let too_much = format!("{:?}", "x".repeat(t.bus.capabilities().max_message_bytes));
    for (payload, kind) in [
        (&*too_much, ErrorKind::TooLarge),
        (r#"{"cents":"#, ErrorKind::InvalidMessage),
        (BROKEN, ErrorKind::InvalidMessage),
    ] {
        let edited = letters[0].message().clone().with_payload(payload.to_owned());
        ensure_eq!(kind_of(queue.replay_edited(&letters[0], edited).await), Some(kind));
    }
    ensure_eq!(queue.list().await?, letters);
    Ok(())
}

async fn two_editors_never_both_succeed(t: Fixture) -> Result<()> {
    let (letters, probe) = (bury(&t, &JOBS, &[Message::new(BROKEN)]).await?, t.probe());
    let [ann, bob] =
        [t.connect("").await?, t.connect("").await?].map(|bus| bus.dead_letters("jobs", GROUP));
    let letter = &letters[0];
    let (first, second) = tokio::join!(
        ann.replay_edited(letter, fixed(letter, 1)),
        bob.replay_edited(letter, fixed(letter, 2))
    );
    let (winner, loser) = if first.is_ok() { (first?, second) } else { (second?, first) };
    ensure_eq!(kind_of(loser), Some(ErrorKind::Conflict));
    ensure_eq!(
        kind_of(ann.replay_edited(letter, fixed(letter, 3)).await),
        Some(ErrorKind::Conflict)
    );
    let running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?;
    probe.count(1).await?;
    t.finish(running).await?;
    probe.check_once_each(&[winner])
}

/// With no list, it fails.
struct Records(Option<Mutex<Vec<Value>>>);

#[async_trait]
impl Audit for Records {
    async fn record(&self, record: &AuditRecord) -> ferrybus::Result<()> {
        let list = self.0.as_ref().and_then(|list| list.lock().ok());
        list.ok_or_else(|| Error::new(ErrorKind::Other, "the disk is full"))?
            .extend(serde_json::from_str::<Value>(record.as_json()));
        Ok(())
    }
}

async fn no_change_is_made_without_an_audit_record(t: Fixture) -> Result<()> {
    let letters = bury(&t, &JOBS, &numbered(3, 1)).await?;
    let queue = t.bus.dead_letters("jobs", GROUP).with_operator("ann");
    ensure!(
        queue.clone().with_audit(Arc::new(Records(None))).discard(&Filter::all()).await.is_err()
    );
    ensure_eq!(queue.list().await?, letters);

    let records = Arc::new(Records(Some(Mutex::default())));
    let (queue, only) = (queue.with_audit(records.clone()), |place: usize| {
        Filter::all().ids([letters[place].id()])
    });
    queue.replay(&only(0)).await?;
    let sent = queue.replay_edited(&letters[1], fixed(&letters[1], 1)).await?;
    queue.discard(&only(2)).await?;
    let records =
        Vec::from_iter(records.0.iter().flat_map(|list| list.lock()).flat_map(|list| list.clone()));
    let brief = |one: &Value| {
        json!([
            one["action"],
            one["stage"],
            one["dead_letters"][0]["id"],
            one["operator"],
            one["queue"]
        ])
    };
    let expected =
        ["replay", "edit", "discard"].iter().zip(&letters).flat_map(|(action, letter)| {
            ["begun", "done"]
                .map(|stage| json!([action, stage, letter.id(), "ann", "jobs/workers"]))
        });
    ensure_eq!(Vec::from_iter(records.iter().map(brief)), Vec::from_iter(expected));
    ensure_eq!(records[2]["original"], serde_json::from_str::<Value>(&letters[1].to_json())?);
    ensure_eq!(records[3]["new_message_id"].as_str(), sent.id());
    Ok(())
}
