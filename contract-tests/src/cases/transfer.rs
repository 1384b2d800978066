//! Exporting, importing and archiving dead letters.

use std::io::Cursor;

use ferrybus::{DeadLetters, Headers};

use super::prelude::*;
use super::replay::bury;
use crate::fixture::{dead_letter, with_options};

cases!("transfer":
    an_export_comes_back_byte_for_byte,
    a_long_import_keeps_the_order_of_a_key,
    a_damaged_export_changes_nothing,
    an_import_with_oversized_headers_stores_all_or_nothing,
    archived_dead_letters_are_found_and_replayed,
);

async fn export(queue: &DeadLetters) -> Result<String> {
    let mut lines = Vec::new();
    queue.export(&Filter::all(), &mut lines).await?;
    Ok(String::from_utf8(lines)?)
}

async fn an_export_comes_back_byte_for_byte(t: Fixture) -> Result<()> {
    let headers = Headers::from_iter([("h", Some(&b"\xff\0"[..])), ("h", None), ("e", Some(b""))]);
    let odd = Message::from_parts(
        Some(vec![0xfe, 0].into()),
        headers,
        Some(Vec::from_iter(0..=255).into()),
    );
    let messages =
        [odd, keyed("a", "one\r\n\u{1b}[2J"), keyed("a", ""), Message::default().with_key("b")];
    let (letters, probe) = (bury(&t, &ORDERS, &messages).await?, t.probe());
    let queue = t.bus.dead_letters("orders", GROUP);
    let exported = export(&queue).await?;
    ensure_eq!(queue.import(Cursor::new(&exported)).await?, 0);
    ensure_eq!(queue.discard(&Filter::all()).await?, messages.len());
    let as_saved = format!("\u{feff}{}", exported.replace('\n', "\r\n\r\n"));
    ensure_eq!(queue.import(Cursor::new(as_saved)).await?, messages.len());
    ensure_eq!(export(&queue).await?, exported);

    ensure_eq!(queue.replay(&Filter::all()).await?, messages.len());
    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.count(messages.len()).await?;
    ensure!(
        letters
            .iter()
            .all(|letter| probe.seen().iter().any(|call| call.message == *letter.message()))
    );
    Ok(())
}

/// Many of them failed in the same millisecond, and their ids are in no order.
async fn a_long_import_keeps_the_order_of_a_key(t: Fixture) -> Result<()> {
    drop(t.group(&ORDERS, GROUP).await?);
    let letters = Vec::from_iter(numbered(1, 600).into_iter().map(|it| dead_letter(&ORDERS, it)));
    let lines = String::from_iter(letters.iter().map(|letter| letter.to_json() + "\n"));
    ensure_eq!(t.bus.dead_letters("orders", GROUP).import(Cursor::new(lines)).await?, 600);
    let listed = t.dead_letters(&ORDERS, GROUP, 600).await?;
    let moved = letters.iter().zip(&listed).position(|(put, found)| put.id() != found.id());
    ensure!(moved.is_none(), "the listing differs from the import at place {moved:?}");
    Ok(())
}

async fn an_import_with_oversized_headers_stores_all_or_nothing(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    let queue = t.bus.dead_letters("jobs", GROUP);
    for (name, size) in [("h".to_owned(), 150_000), ("h".repeat(300), 1)] {
        let odd = Message::new("odd").with_header(&name, "x".repeat(size));
        let lines = [Message::new("first"), odd].map(|it| dead_letter(&JOBS, it).to_json() + "\n");
        let before = queue.list().await?.len();
        let added = match queue.import(Cursor::new(lines.concat())).await {
            Ok(_) => 2,
            Err(error) if error.to_string().starts_with("line 2") => 0,
            Err(error) => return Err(error.into()),
        };
        ensure_eq!(queue.list().await?.len(), before + added);
    }
    Ok(())
}

async fn a_damaged_export_changes_nothing(t: Fixture) -> Result<()> {
    bury(&t, &JOBS, &numbered(3, 1)).await?;
    let exported = export(&t.bus.dead_letters("jobs", GROUP)).await?;
    drop(t.group(&JOBS, "other").await?);
    let other = t.bus.dead_letters("jobs", "other");
    for (damaged, expected) in
        [(exported[..exported.len() - 9].to_owned(), "line 3"), (exported.repeat(2), "line 4")]
    {
        let error = other.import(Cursor::new(damaged)).await.err().context("it was taken")?;
        ensure!(
            error.kind() == ErrorKind::Format && error.to_string().contains(expected),
            "{error}"
        );
    }
    ensure_eq!(other.list().await?, []);
    ensure_eq!(other.import(Cursor::new(exported)).await?, 3);
    Ok(())
}

async fn archived_dead_letters_are_found_and_replayed(t: Fixture) -> Result<()> {
    let url =
        t.target.archive.as_ref().ok_or(Needs("Target::archive", "the target has no archive"))?;
    let archive =
        ferrybus::connect(&with_options(url, &format!("namespace={}", t.namespace()))).await?;
    let (messages, healthy, fixed) = (numbered(4, 5), t.probe(), t.probe());
    let bystander =
        t.group(&ORDERS, "healthy").await?.on_raw(&ORDERS, healthy.accepting()).start().await?;
    let (mut letters, queue) =
        (bury(&t, &ORDERS, &messages).await?, t.bus.dead_letters("orders", GROUP));
    // An archive lists the oldest first, and different keys may have been buried in another order.
    letters.sort_by_key(|letter| letter.failure().last_failed_at());
    ensure_eq!(queue.archive(&Filter::all(), &archive).await?, messages.len());
    ensure_eq!(queue.list().await?, []);

    let [archived] = &t.bus.archived_dead_letters(&archive).await?[..] else {
        anyhow::bail!("not one queue")
    };
    ensure_eq!(
        (archived.to_string(), archived.list().await?),
        (queue.to_string(), letters.clone())
    );
    let (first, all) = (letters[0].failure().last_failed_at(), Filter::all);
    for (filter, expected) in [
        (all().key("k1").kind(FailureKind::Permanent).since(first), 5),
        (all().contains("k2:3"), 1),
        (all().until(first - millis(1000)), 0),
        (all().event_type("other"), 0),
    ] {
        ensure_eq!(
            (&filter, archived.select(&filter).await?.summary().count()),
            (&filter, expected)
        );
    }
    let one = all().ids([letters[0].id()]);
    let (first, second) = tokio::join!(archived.replay(&one), archived.replay(&one));
    ensure_eq!(
        std::collections::HashSet::from([first, second].map(kind_of)),
        [None, Some(ErrorKind::Conflict)].into()
    );
    ensure_eq!(archived.replay(&all()).await?, messages.len() - 1);

    let running = t.bus.consumer(GROUP).on_raw(&ORDERS, fixed.accepting()).start().await?;
    tokio::try_join!(fixed.distinct(messages.len()), healthy.distinct(messages.len()))?;
    tokio::try_join!(t.finish(running), t.finish(bystander))?;
    ensure_eq!(archived.list().await?, []);
    archive.close().await;
    fixed
        .check_key_order()
        .and(fixed.check_once_each(&messages))
        .and(healthy.check_once_each(&messages))
}
