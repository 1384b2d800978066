use crate::{everywhere, sqlite};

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
    ];
    for file in saved {
        shell.feed("publish t --ordered --key-field id", &file).ok();
        assert_eq!(
            shell.run("consume t --group g --ordered --idle-exit 200ms").ok(),
            clean,
            "{file:?}"
        );
    }
    shell
        .feed("publish t --ordered --key k", b"\xff\xfea\0\n\0")
        .fails_with(&["UTF-16", "sent 0 messages"]);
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
    for mut shell in everywhere() {
        shell.run("provision t --group g --ordered").ok();
        shell.feed("publish t", "x").fails_with(&["`t` is ordered", "sent 0 messages"]);
        shell.run("consume t --group g").fails_with(&["`t` is ordered"]);
        shell.feed("publish t --ordered", "x").fails_with(&["--key"]);
        shell.url =
            Some(shell.url.map_or("sqlite://ferrybus.db?provision=false".to_owned(), |url| {
                url + "&provision=false"
            }));
        shell.feed("publish other", "x").fails_with(&["`other` does not exist"]);
    }
}
