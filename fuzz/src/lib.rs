//! What must hold for any input to each parser: no panic, and what is accepted can be stored and read again.

use std::time::Duration;

use ferrybus_core::adapter::BrokerUrl;
use ferrybus_core::{Cause, DeadLetter, FailureKind, FailureRecord, Headers, Message, envelope};
use ferrybus_rabbitmq::internal::restore_foreign;
use lapin::BasicProperties;
use lapin::protocol::basic::gen_properties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

/// A parser, with a check and some valid input to start from.
pub struct Parser {
    /// Its name for `scripts/fuzz`.
    pub name: &'static str,
    /// Panics on a bug.
    pub check: fn(&[u8]),
    /// Valid inputs.
    pub seeds: &'static [&'static [u8]],
}

/// A message is written as lines of `NAME=VALUE`, and a last line with its payload.
pub const PARSERS: [Parser; 7] = [
    Parser {
        name: "envelope",
        check: envelope,
        seeds: &[
            b"content-type=application/cloudevents+json\n{\"specversion\":\"1.0\",\"id\":\"1\",\"source\":\"/a\",\"type\":\"t\",\"n\":5,\"data\":{\"a\":1}}",
            b"content-type=application/cloudevents\n{\"id\":\"1\",\"datacontenttype\":\"text/plain\",\"data_base64\":\"aGk=\"}",
            b"z=1\nce_time=2026-01-31T08:00:00Z\ntraceparent=00-1-2-01\nce_id\n\0\0\0\x01a\xff\xff\xff\xff",
        ],
    },
    Parser { name: "failure", check: failure, seeds: &[include_bytes!("../../crates/core/fixtures/failure-record-1.json")] },
    Parser { name: "import", check: import, seeds: &[include_bytes!("../../crates/core/fixtures/dead-letter-1.jsonl")] },
    Parser {
        name: "spring",
        check: spring,
        seeds: &[b"kafka_dlt-exception-fqcn=a.DeserializationException\nkafka_dlt-exception-message=no\nkafka_original-topic=t\nkafka_original-partition=\0\0\0\x03\nretry_topic-attempts=\0\0\0\x04\nown=1\nbody"],
    },
    Parser {
        name: "x-death",
        check: x_death,
        seeds: &[br#"{"x-death":[{"queue":"q","reason":"rejected","time":1700000000,"count":2,"exchange":"e"}],"ce-id":"1","ferrybus-key":"k","n":-1.5}"#, b"\x24\x40\0\0\0\x0e\x01\xffF\0\0\0\x07\x01aI\0\0\0\x07\x01\xfe\0\0\0\0\0\0\0\x09"],
    },
    Parser {
        name: "attributes",
        check: attributes,
        seeds: &[b"ce-id=1\nferrybus-body=base64\nferrybus-key=k\nferrybus-wait-until=5\nferrybus-failure={\nferrybus-failure-1=}\naGk=", b"ferrybus-body=packed\nferrybus-packed=AAAAAWsAAAABaw==\nAAAAAXAAAAABaw=="],
    },
    Parser {
        name: "url",
        check: url,
        seeds: &[b"a@host:1,b:2/v?namespace=n&alias=a:b&provision=false&lease=10s", b"?x=%41&tls_cert="],
    },
];

fn message(input: &[u8]) -> Message {
    let mut lines = input.split(|byte| *byte == b'\n');
    let mut message = Message::new(lines.next_back().unwrap_or_default().to_vec());
    for mut parts in lines.map(|line| line.splitn(2, |byte| *byte == b'=')) {
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        message.headers_mut().append(&name, parts.next());
    }
    message
}

/// Whatever was read must survive an export and an import, and be fit to show.
fn check_letter(letter: &DeadLetter) {
    let line = letter.to_json();
    assert!(!line.contains(char::is_control), "{line:?}");
    let again =
        DeadLetter::from_json(line.as_bytes()).unwrap_or_else(|error| panic!("{error}: {line}"));
    assert_eq!((again.message(), again.to_json()), (letter.message(), line));
    let record =
        FailureRecord::decode(&letter.failure().encode(usize::MAX)).expect("a stored record");
    assert_eq!(Cause::of(&record), Cause::of(letter.failure()));
}

fn envelope(input: &[u8]) {
    let original = message(input);
    if let Ok(headers) = Headers::from_packed(original.body().to_vec()) {
        assert_eq!(Headers::from_iter(headers.iter()), headers);
    }
    let mut message = envelope::unwrap_structured(&original).ok().flatten().unwrap_or(original);
    let (before, _) = (message.clone(), (message.time(), Message::default().caused_by(&message)));
    envelope::stamp(&mut message, "/fuzz");
    assert!(
        before.headers().iter().all(|header| message.headers().iter().any(|kept| kept == header))
    );
    assert!(before.id().is_none_or(|id| message.id() == Some(id)));
}

fn failure(input: &[u8]) {
    if let Ok(mut record) = FailureRecord::decode(input) {
        check_letter(&DeadLetter::new(Message::default(), record.clone()));
        record.push(FailureKind::Transient, "once more", Duration::from_millis(1));
        FailureRecord::decode(&record.encode(600)).expect("a shortened record");
    }
}

fn import(input: &[u8]) {
    DeadLetter::from_json(input).iter().for_each(check_letter);
}

fn spring(input: &[u8]) {
    // A producer chooses the record's time.
    let millis = input.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes) >> 1);
    let (letter, original) = ferrybus_kafka::internal::restore_foreign(message(input), millis);
    assert_eq!((letter.message(), original.body()), (&message(input), letter.message().body()));
    check_letter(&letter);
}

fn amqp(value: &Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(value) => AMQPValue::Boolean(*value),
        Value::Number(number) => number
            .as_u64()
            .map_or(AMQPValue::Double(number.as_f64().unwrap_or(0.0)), AMQPValue::Timestamp),
        Value::String(text) => AMQPValue::LongString(text.as_str().into()),
        Value::Array(items) => AMQPValue::FieldArray(Vec::from_iter(items.iter().map(amqp)).into()),
        Value::Object(fields) => {
            let mut table = FieldTable::default();
            for (name, value) in fields {
                ShortString::try_new(name.as_str())
                    .into_iter()
                    .for_each(|name| _ = table.insert(name, amqp(value)));
            }
            AMQPValue::FieldTable(table)
        }
    }
}

fn x_death(input: &[u8]) {
    if let Ok(AMQPValue::FieldTable(table)) = serde_json::from_slice(input).map(|json| amqp(&json))
    {
        let properties = BasicProperties::default().with_headers(table);
        // lapin refuses to write some tables, such as one with a NUL in a name.
        if let Ok(written) = gen_properties(&properties)(Vec::new().into()) {
            check_letter(&restore_foreign(&written.write).expect("properties that lapin wrote"));
        }
    }
    restore_foreign(input).iter().for_each(check_letter);
}

fn attributes(input: &[u8]) {
    let message = message(input);
    let all = message
        .headers()
        .iter()
        .map(|(name, value)| (name.to_owned(), value.unwrap_or_default().to_vec()));
    let envelope =
        ferrybus_adapter_kit::decode_attributes(all, message.body().to_vec().into(), None);
    let failure = FailureRecord::decode(envelope.failure.unwrap_or_default().as_bytes());
    check_letter(&DeadLetter::restore("1".into(), envelope.message, failure, "t", "g"));
}

/// The input follows the start of a password, which no message may show.
fn url(input: &[u8]) {
    let text =
        format!("amqp://user:\u{2603}{}", String::from_utf8_lossy(input).replace('\u{2603}', ""));
    let read = BrokerUrl::parse(&text).and_then(|mut url| {
        url.take_duration("lease", Duration::ZERO..=Duration::MAX)?;
        url.finish()
            .and(url.without_options())
            .map(|_| format!("{url:?} {}", url.names().plain("t")))
    });
    assert!(
        !read.unwrap_or_else(|error| error.to_string()).contains('\u{2603}')
            || input.contains(&b'%')
    );
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    const PIECES: &[&[u8]] = &[
        b"",
        b"0",
        b"-1",
        b"99999999",
        b"18446744073709551615",
        b"null",
        b"\"",
        b"\\u0000",
        b"\n",
        b"=",
        b"&",
        b"\xff",
        b"\xc2\x9b",
        b"[",
        b"{}",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_parser_survives_damaged_input(seed: Index, edits in prop::collection::vec((any::<Index>(), 0..4_usize, select(PIECES)), 0..4)) {
            for parser in &super::PARSERS {
                let mut input = seed.get(parser.seeds).to_vec();
                for (place, cut, piece) in &edits {
                    let start = place.index(input.len() + 1);
                    input.splice(start..input.len().min(start + cut), piece.iter().copied());
                }
                (parser.check)(&input);
            }
        }
    }
}
