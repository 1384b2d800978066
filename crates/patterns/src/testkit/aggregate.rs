use std::fmt::Debug;

use crate::eventstore::event::{Encoded, decode, encode};
use crate::eventstore::{Aggregate, Personal};

/// An aggregate that has had these events, each stored and read back as the event store would.
#[track_caller]
pub fn given<A: Aggregate>(events: impl IntoIterator<Item = A::Event>) -> Given<A> {
    let mut state = A::default();
    for event in events {
        let (event_type, version, data) = stored::<A>(&event);
        state.apply(&stored_event::<A>(&event_type, version, &data));
    }
    Given(state)
}

/// An event from the data of one of its versions, through the aggregate's upcasters.
#[track_caller]
pub fn stored_event<A: Aggregate>(event_type: &str, version: u32, data: &str) -> A::Event {
    match decode::<A>(event_type, version, data) {
        Ok(event) => event,
        Err(cause) => panic!("cannot read `{event_type}` version {version}: {cause}"),
    }
}

/// Personal data for a test. It equals another with the same label, and no key opens it.
pub fn personal<T>(label: &str) -> Personal<T> {
    let Ok(personal) = format!("test.{label}").parse();
    personal
}

#[track_caller]
fn stored<A: Aggregate>(event: &A::Event) -> Encoded {
    match encode::<A>(event) {
        Ok(encoded) => encoded,
        Err(error) => panic!("{error}"),
    }
}

/// What [`given`] gives.
#[derive(Debug)]
#[must_use]
pub struct Given<A>(A);

impl<A: Aggregate> Given<A> {
    /// Lets it decide on a command.
    pub fn when(self, command: A::Command) -> When<A> {
        When { decision: self.0.decide(&command), state: self.0 }
    }
}

/// A decision, still to be checked.
#[derive(Debug)]
#[must_use = "nothing is checked without `then` or `then_refused`"]
pub struct When<A: Aggregate> {
    state: A,
    decision: Result<Vec<A::Event>, A::Error>,
}

impl<A: Aggregate<Error: Debug>> When<A> {
    /// Checks that exactly these events follow, as they would be stored. Returns the state after them.
    #[track_caller]
    pub fn then(mut self, expected: impl IntoIterator<Item = A::Event>) -> A {
        let events = match self.decision {
            Ok(events) => events,
            Err(error) => panic!("the command was refused: {error:?}"),
        };
        // A map's fields may come in any order.
        let comparable = |event: &A::Event| {
            let (event_type, _, data) = stored::<A>(event);
            (event_type, serde_json::from_str::<serde_json::Value>(&data).unwrap_or_default())
        };
        let expected = Vec::from_iter(expected.into_iter().map(|event| comparable(&event)));
        assert_eq!(
            Vec::from_iter(events.iter().map(comparable)),
            expected,
            "other events followed"
        );
        events.iter().for_each(|event| self.state.apply(event));
        self.state
    }

    /// Checks that the command is refused with this error.
    #[track_caller]
    pub fn then_refused(self, expected: A::Error)
    where
        A::Error: PartialEq,
    {
        match self.decision {
            Ok(events) => panic!(
                "the command was accepted: {:?}",
                Vec::from_iter(events.iter().map(stored::<A>))
            ),
            Err(error) => assert_eq!(error, expected, "it was refused for another reason"),
        }
    }
}
