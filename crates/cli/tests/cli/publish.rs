use crate::{on_each, sqlite};

#[test]
fn files_as_people_save_them_publish_the_same_messages() {
    let shell = sqlite();
    shell.run("provision t --group g --ordered").ok();
    let clean = "{\"id\":\"é\"}\n {\"id\": 2} \n";
    let saved = [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\n\r\n \t\n"),
        clean.trim_end_matches('\n').to_owned(),
        clean.replace("\n ", "\n\u{feff} "),
    ];
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", saved[0]).encode_utf16().flat_map(bytes).collect()
    };
    let encoded = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
    for file in saved.clone().map(String::into_bytes).into_iter().chain(encoded) {
        shell.feed("publish t --ordered --key-field id", &file).ok();
        assert_eq!(
            shell.run("consume t --group g --ordered --idle-exit 200ms").ok(),
            clean,
            "{file:?}"
        );
    }
}

#[test]
fn a_file_that_cannot_be_split_into_messages_is_refused_with_the_cause() {
    let shell = sqlite();
    shell.run("provision t --group g").ok();
    for (file, cause) in [
        (&b"{\0}\0\n\0"[..], "UTF-16 with no byte-order mark"),
        (b"\0{\0}\0\n", "UTF-16 with no byte-order mark"),
        (b"\xff\xfe\0\0a\0\0\0", "NUL"),
        (b"{\"a\":1}\r{\"a\":2}\r", "CR"),
        (b"{\n  \"a\": 1\n}\n", "jq -c"),
        (b"[{\"a\": 1},\n {\"a\": 2}]\n", "jq -c"),
        (b"caf\xe9\n", "not UTF-8"),
    ] {
        shell.feed("publish t", file).fails_with(&["line 1", cause, "sent 0 messages"]);
    }
    let only_odd = "{\"cut\": 1\n[INFO] started\n{broken\n{\"last\":\n";
    shell.feed("publish t", only_odd).ok();
    assert_eq!(shell.run("consume t --group g --idle-exit 200ms").ok(), only_odd);
}

#[test]
fn a_bad_line_is_reported_with_its_number_and_nothing_after_it_is_sent() {
    let shell = sqlite();
    shell.run("provision t --group g").ok();
    let huge = format!("{{\"id\":1,\"x\":\"{}\"}}", "x".repeat((16 << 20) - 50));
    for (bad, cause) in [
        ("{broken", "not a JSON object"),
        ("{}", "no field `id`"),
        ("{\"id\":null}", "string or a number"),
        (&huge, "too large"),
    ] {
        shell
            .feed("publish t --key-field id", format!("{{\"id\":1}}\n\n{bad}\n{{\"id\":2}}\n"))
            .fails_with(&["line 3", cause, "sent 1 message "]);
        assert_eq!(shell.run("consume t --group g --idle-exit 200ms").ok(), "{\"id\":1}\n");
    }
}

#[test]
fn endless_input_is_refused_at_the_limit() {
    for flags in ["", " --raw"] {
        sqlite().run(&format!("publish t /dev/zero{flags}")).fails_with(&["too large", "16777216"]);
    }
}

#[test]
fn raw_input_is_one_message_unchanged() {
    let (shell, bytes) = (sqlite(), b"\xef\xbb\xbfa\r\n\n\xff\0");
    shell.run("provision t --group g").ok();
    shell.feed("publish t --raw", bytes).ok();
    assert_eq!(shell.run("consume t --group g --max 1").out, [&bytes[..], b"\n"].concat());
}

#[test]
fn a_bad_url_or_an_unreachable_broker_is_named_without_its_password() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| listener.local_addr())
        .unwrap();
    let mut cases = vec![
        ("localhost:9092".to_owned(), "scheme".to_owned()),
        ("redis://u:hunter2@host".to_owned(), "unknown scheme `redis`".to_owned()),
        ("sqlite://no/such/folder/bus.db".to_owned(), "no/such/folder".to_owned()),
        ("sqlite://bus.db?leas=1s".to_owned(), "unknown option \"leas\"".to_owned()),
    ];
    let unreachable = |feature: &str, is_built: bool| {
        if is_built { closed.to_string() } else { format!("`{feature}` feature") }
    };
    cases.push((format!("kafka://{closed}"), unreachable("kafka", cfg!(feature = "kafka"))));
    cases.push((
        format!("amqp://u:hunter2@{closed}"),
        unreachable("rabbitmq", cfg!(feature = "rabbitmq")),
    ));
    for (url, cause) in cases {
        assert!(
            !sqlite()
                .run(&format!("publish t --broker {url}"))
                .fails_with(&[&cause])
                .contains("hunter2")
        );
    }
}

#[test]
fn a_mismatch_or_a_missing_topic_is_named() {
    on_each(|mut shell| {
        shell.run("provision t --group g --ordered").ok();
        shell.feed("publish t", "x").fails_with(&["`t` is ordered", "--key"]);
        shell.run("provision u --group g").ok();
        shell
            .feed("publish u --ordered --key k", "x")
            .fails_with(&["`u` is unordered", "sent 0 messages"]);
        shell.run("consume u --group g --ordered").fails_with(&["`u` is unordered"]);
        shell.url =
            Some(shell.url.map_or("sqlite://ferrybus.db?provision=false".to_owned(), |url| {
                url + "&provision=false"
            }));
        shell.feed("publish other", "x").fails_with(&["`other` does not exist"]);
    });
}

#[test]
fn lines_for_a_topic_with_no_group_are_not_said_to_have_perhaps_arrived() {
    let said = sqlite().feed("publish typo", "1\n2\n3\n").fails_with(&["has no group"]);
    assert!(!said.contains("may have arrived"), "{said}");
}
