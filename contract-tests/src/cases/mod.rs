//! The cases, with a module for each guarantee.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::Fixture;

/// Lists a module's cases. `=> Company` says what one may run beside.
macro_rules! cases {
    ($area:literal: $($case:ident $(=> $company:ident)?,)+) => {
        pub(super) fn cases() -> Vec<super::Case> {
            vec![$(super::Case { $(company: super::Company::$company,)? ..super::Case::new($area, stringify!($case), $case) }),+]
        }
    };
}

macro_rules! ensure_eq {
    ($left:expr, $right:expr $(,)?) => {
        match (&$left, &$right) {
            (left, right) => {
                anyhow::ensure!(left == right, "{}:{}: {left:?} is not {right:?}", file!(), line!())
            }
        }
    };
}

mod aliases;
mod broadcast;
mod bytes;
mod calls;
mod crashes;
mod dead_letters;
mod delivery;
mod deploys;
mod edits;
mod handlers;
mod limits;
mod network;
mod operating;
mod order;
mod outages;
mod publish;
mod recovery;
mod replay;
mod requests;
mod retries;
mod search;
mod slow;
mod stopping;
mod transfer;

/// What every module needs.
mod prelude {
    pub use std::sync::Arc;
    pub use std::time::{Duration, Instant};

    pub use anyhow::{Context as _, Result, ensure};
    pub use ferrybus::{
        Context, ErrorKind, FailureKind, Filter, HandlerError, HandlerResult, Message, Topic,
    };
    pub use tokio::time::sleep;

    pub(crate) use crate::fixture::{GROUP, QUICK, keyed, numbered};
    pub(crate) use crate::skips::{NO_RECORDS, Needs};
    pub use crate::{Fixture, JOBS, ORDERS, Probe, Sighting, Unsupported};

    pub const fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// Longer than any case runs.
    pub const NEVER: Duration = Duration::from_secs(600);

    pub fn refuse(_: &Sighting) -> HandlerResult {
        Err(HandlerError::permanent("refused"))
    }

    pub fn fail_if(condition: bool) -> HandlerResult {
        if condition { Err("as planned".into()) } else { Ok(()) }
    }

    pub fn kind_of<T>(result: ferrybus::Result<T>) -> Option<ErrorKind> {
        result.err().map(|error| error.kind())
    }
}

/// What a case may run beside.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Company {
    Any,
    /// The same, but it spends long waiting, so it does not count towards the limit on cases at once.
    Patient,
    /// It restarts its broker, loads it fully, or takes the proxy's port.
    OtherBrokers,
    /// It checks how late something is, so nothing may keep the cores busy.
    Quiet,
}

#[derive(Clone)]
pub(crate) struct Case {
    pub area: &'static str,
    pub name: &'static str,
    pub company: Company,
    pub run: Arc<dyn Fn(Fixture) -> LocalBoxFuture<'static, Result<()>> + Send + Sync>,
}

impl Case {
    pub fn new<F: Future<Output = Result<()>> + 'static>(
        area: &'static str,
        name: &'static str,
        run: fn(Fixture) -> F,
    ) -> Self {
        Self {
            area,
            name,
            company: Company::Any,
            run: Arc::new(move |fixture| Box::pin(run(fixture))),
        }
    }
}

pub(crate) fn all() -> Vec<Case> {
    let areas = [
        publish::cases,
        delivery::cases,
        handlers::cases,
        deploys::cases,
        order::cases,
        retries::cases,
        outages::cases,
        crashes::cases,
        dead_letters::cases,
        search::cases,
        replay::cases,
        edits::cases,
        transfer::cases,
        operating::cases,
        bytes::cases,
        slow::cases,
        stopping::cases,
        recovery::cases,
        network::cases,
        limits::cases,
        aliases::cases,
        broadcast::cases,
        requests::cases,
        calls::cases,
    ];
    areas.iter().flat_map(|cases| cases()).collect()
}
