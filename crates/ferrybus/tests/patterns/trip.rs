//! A saga for the tests: a flight and a room, the payment, and then the tickets.

use std::time::Duration;

use ferrybus::saga::{Command, Saga, SagaBuilder, Step, Wait};
use ferrybus::{IntegrationEvent, RetryPolicy, Topic};
use serde::{Deserialize, Serialize};

pub const FLIGHTS: Topic = Topic::unordered("flights");
pub const OTHERS: Topic = Topic::unordered("others");

/// Each command holds the trip's id, and is answered with a text.
macro_rules! commands {
    ($($type:ident $name:literal $topic:ident),*) => {$(
        #[derive(Serialize, Deserialize, IntegrationEvent)]
        #[event(name = $name, topic = $topic)]
        pub struct $type {
            pub trip: String,
        }

        impl Command for $type {
            type Done = Option<String>;
            type Refusal = ();
        }

        impl $type {
            pub fn of(trip: &Trip) -> Self {
                Self { trip: trip.id.clone() }
            }
        }
    )*};
}

commands!(Fly "fly" FLIGHTS, Unfly "unfly" FLIGHTS, Stay "stay" OTHERS, Unstay "unstay" OTHERS,
    Pay "pay" OTHERS, Mail "mail" OTHERS, Phone "phone" OTHERS);

#[derive(Default, Serialize, Deserialize)]
pub struct Trip {
    pub id: String,
    pub seat: Option<String>,
}

pub const NEWS: Topic = Topic::unordered("news");
pub const THREE_DAYS: Duration = Duration::from_secs(3 * 86_400);

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "visa", topic = NEWS)]
pub struct Visa {
    pub trip: String,
    pub seat: Option<String>,
}

/// It has no deadline yet.
pub fn visa(name: &'static str) -> Wait<Trip, Visa> {
    Wait::for_event(name, |trip: &Trip| trip.id.clone(), |visa: &Visa| visa.trip.clone())
        .on_event(|trip, visa| trip.seat = visa.seat)
}

/// A trip whose visa names no seat is given up, and one whose id starts with `long` needs a room.
pub fn trip_with_visa() -> Saga<Trip> {
    let room = Step::new("room", Stay::of).compensate(Unstay::of);
    Saga::builder("trip", 2)
        .timeout(THREE_DAYS)
        .step(flight().compensate(Unfly::of))
        .when("long?", |trip| trip.id.starts_with("long"), |arm| arm.step(room))
        .wait(visa("visa").timeout(THREE_DAYS))
        .when("denied?", |trip| trip.seat.is_none(), |arm| arm.abort())
        .pivot(Step::new("payment", Pay::of))
        .on_cancelled(|trip| trip.seat = Some("cancelled".into()))
        .build()
        .expect("a saga")
}

pub fn flight() -> Step<Trip, Fly> {
    Step::new("flight", Fly::of).on_done(|trip, seat| trip.seat = seat)
}

pub fn up_to_payment(version: u32) -> SagaBuilder<Trip> {
    Saga::builder("trip", version)
        .timeout(THREE_DAYS)
        .retry(RetryPolicy::new().attempts(2).backoff(Duration::from_millis(5)))
        .step(flight().compensate(Unfly::of))
        .step(Step::new("room", Stay::of).compensate(Unstay::of))
        .pivot(Step::new("payment", Pay::of))
}

pub fn trip() -> Saga<Trip> {
    up_to_payment(1)
        .then(Step::new("tickets", Mail::of).correct(Phone::of))
        .build()
        .expect("a saga")
}
