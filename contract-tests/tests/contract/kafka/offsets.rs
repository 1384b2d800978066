//! The group's place, when an operator, a mirror or retention moves things under it.

use std::time::Duration;

use anyhow::{Result, ensure};
use ferrybus::{HandlerError, Message, RetryPolicy, Topic};
use ferrybus_contract_tests::{Fixture, JOBS};
use metrics_exporter_prometheus::PrometheusBuilder;
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};

use super::{WAIT, admin, client, commit, committed, create};

crate::native_cases!(
    a_transaction_leaves_no_backlog,
    a_commit_that_was_moved_back_skips_nothing,
    a_group_that_kafka_forgot_resumes_from_its_mark,
    a_group_that_kafka_forgot_does_not_skip_to_the_end_again,
    records_deleted_before_they_were_read_are_counted,
    a_topic_recreated_under_a_running_group_is_read_whole,
    a_topic_recreated_under_a_stopped_group_is_read_whole,
    someone_elses_deleted_topic_is_left_for_them_to_make_again,
    deleting_a_group_deletes_its_offsets,
);

const LOG: Topic = JOBS.with_partitions(1);

fn name(t: &Fixture) -> String {
    format!("{}--jobs", t.namespace())
}

fn numbered(prefix: &str, count: usize) -> Vec<Message> {
    Vec::from_iter((0..count).map(|number| Message::new(format!("{prefix}:{number}"))))
}

/// Runs a consumer until it has handled these, and checks that it handled nothing else.
async fn drain(t: &Fixture, options: &str, expected: &[Message]) -> Result<()> {
    let (bus, probe) = (t.connect(options).await?, t.probe());
    t.adopt(&LOG, "workers");
    let running = bus.consumer("workers").on_raw(&LOG, probe.accepting()).start().await?;
    probe.distinct(expected.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(expected)
}

async fn publish_and_drain(t: &Fixture, messages: &[Message]) -> Result<()> {
    t.publish(&LOG, messages).await?;
    drain(t, "", messages).await
}

async fn a_transaction_leaves_no_backlog(t: Fixture) -> Result<()> {
    let (name, probe) = (name(&t), t.probe());
    let running = t.group(&LOG, "workers").await?.on_raw(&LOG, probe.accepting()).start().await?;
    let producer: FutureProducer = client(&t)?.set("transactional.id", t.namespace()).create()?;
    producer.init_transactions(WAIT)?;
    let send = async |text: &str| {
        producer.begin_transaction()?;
        let sending = producer.send(FutureRecord::<(), _>::to(&name).payload(text), WAIT);
        let offset = sending.await.map_err(|(error, _)| error)?.offset;
        match text {
            "aborted" => producer.abort_transaction(WAIT)?,
            _ => producer.commit_transaction(WAIT)?,
        }
        anyhow::Ok(offset)
    };
    let [_, _, last] = [send("first").await?, send("aborted").await?, send("last").await?];
    probe.text("last").await?;
    let past_the_marker = Offset::Offset(last + 2);
    let has_passed = async || Ok((committed(&t, &name)?.0 == past_the_marker).then_some(()));
    t.eventually("a commit past the last marker", has_passed).await?;
    running.stop().await?;
    ensure!(probe.texts() == ["first", "last"]);
    send("aborted").await?;
    let is_empty =
        async || Ok(t.bus().counts("jobs", "workers").await?.backlog.filter(|n| *n == 0));
    t.eventually("no backlog", is_empty).await.map(drop)
}

async fn a_commit_that_was_moved_back_skips_nothing(t: Fixture) -> Result<()> {
    let (messages, probe) = (numbered("job", 10), t.probe());
    let all_but_one = probe.completing(async |call| match &*call.text {
        "job:5" => std::future::pending().await,
        _ => Ok(()),
    });
    let consumer = t.group(&LOG, "workers").await?.shutdown_timeout(Duration::from_millis(100));
    t.publish(&LOG, &messages).await?;
    consumer.on_raw(&LOG, all_but_one).run_until(probe.count(9)).await?;
    let (offset, metadata) = committed(&t, &name(&t))?;
    ensure!(offset == Offset::Offset(5), "{offset:?}");
    commit(&t, &name(&t), 0, 2, &metadata)?;
    drain(&t, "", &messages[2..]).await
}

/// Kafka does this to a group that has been empty for a week.
async fn forget(t: &Fixture, options: &str) -> Result<()> {
    let (bus, group) = (t.connect(options).await?, format!("{}--workers", t.namespace()));
    bus.provision(&LOG, "workers").await?;
    let (done, backlog) = (numbered("done", 20), numbered("backlog", 10));
    t.publish(&LOG, &done).await?;
    drain(t, options, &done).await?;
    t.publish(&LOG, &backlog).await?;
    let deleted = admin(t)?.delete_groups(&[&group], &AdminOptions::new()).await?;
    ensure!(deleted[0].is_ok() && committed(t, &name(t))?.0 == Offset::Invalid, "{deleted:?}");
    ensure!(bus.counts("jobs", "workers").await?.backlog == Some(10));
    drain(t, options, &backlog).await
}

async fn a_group_that_kafka_forgot_resumes_from_its_mark(t: Fixture) -> Result<()> {
    forget(&t, "").await
}

async fn a_group_that_kafka_forgot_does_not_skip_to_the_end_again(t: Fixture) -> Result<()> {
    forget(&t, "start=end").await
}

async fn records_deleted_before_they_were_read_are_counted(t: Fixture) -> Result<()> {
    publish_and_drain(&t, &numbered("early", 10)).await?;
    let (messages, probe) = (numbered("late", 700), t.probe());
    t.publish(&LOG, &messages).await?;
    let mut expired = TopicPartitionList::new();
    expired.add_partition_offset(&name(&t), 0, Offset::Offset(610))?;
    admin(&t)?.delete_records(&expired, &AdminOptions::new()).await?;
    let counts = t.bus().counts("jobs", "workers").await?;
    ensure!((counts.backlog, counts.lost) == (Some(100), 600), "{counts:?}");

    // Kafka's own threads report the loss, so the recorder must be the global one.
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let running = t.bus().consumer("workers").on_raw(&LOG, probe.accepting()).start().await?;
    t.complaint(t.bus(), "lost 600 messages").await?;
    let page = metrics.render();
    let is_the_count = |line: &str| line.starts_with("ferrybus_lost{") && line.ends_with("} 600");
    ensure!(page.lines().any(is_the_count) && page.contains("ferrybus_gaps{"), "{page}");
    t.finish(running).await?;
    probe.check_once_each(&messages[600..])?;
    let counts = t.bus().counts("jobs", "workers").await?;
    ensure!((counts.backlog, counts.lost) == (Some(0), 600), "{counts:?}");
    Ok(())
}

/// Returns what the new topic holds, which is more than the old one did.
async fn recreate(t: &Fixture) -> Result<Vec<Message>> {
    let (name, messages) = (name(t), numbered("new", 1200));
    admin(t)?.delete_topics(&[&name], &AdminOptions::new()).await?;
    // A running consumer may create it first.
    drop(create(t, &client(t)?, NewTopic::new(&name, 1, TopicReplication::Fixed(1))).await);
    let producer: FutureProducer = client(t)?.create()?;
    let send =
        |it| producer.send(FutureRecord::<(), _>::to(&name).payload(Message::body(it)), WAIT);
    let sending = futures_util::future::try_join_all(messages.iter().map(send));
    sending.await.map_err(|(error, _)| error)?;
    Ok(messages)
}

async fn a_topic_recreated_under_a_running_group_is_read_whole(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running = t.group(&LOG, "workers").await?.on_raw(&LOG, probe.accepting()).start().await?;
    t.publish(&LOG, &numbered("old", 300)).await?;
    probe.count(300).await?;
    probe.distinct(300 + recreate(&t).await?.len()).await.map(drop)
}

async fn a_topic_recreated_under_a_stopped_group_is_read_whole(t: Fixture) -> Result<()> {
    publish_and_drain(&t, &numbered("old", 300)).await?;
    let (_, metadata) = committed(&t, &name(&t))?;
    let messages = recreate(&t).await?;
    // The last commit of a member that had not noticed yet.
    commit(&t, &name(&t), 0, 300, &metadata)?;
    drain(&t, "", &messages).await
}

async fn someone_elses_deleted_topic_is_left_for_them_to_make_again(t: Fixture) -> Result<()> {
    let (name, probe) = (format!("{}.theirs", t.namespace()), t.probe());
    let make = async || {
        create(&t, &client(&t)?, NewTopic::new(&name, 1, TopicReplication::Fixed(1))).await
    };
    make().await?;
    t.adopt(&LOG, "workers");
    let bus = t.connect(&format!("alias=jobs:{name}")).await?;
    let running = bus.consumer("workers").on_raw(&LOG, probe.accepting()).start().await?;
    t.within("the consumer to join", running.ready()).await?;
    admin(&t)?.delete_topics(&[&name], &AdminOptions::new()).await?;
    t.complaint(&bus, &format!("`{name}`, the alias")).await?;
    make().await?;
    let producer: FutureProducer = client(&t)?.create()?;
    let record = FutureRecord::<(), _>::to(&name).payload("later");
    producer.send(record, WAIT).await.map_err(|(error, _)| error)?;
    probe.text("later").await?;
    Ok(running.stop().await?)
}

async fn deleting_a_group_deletes_its_offsets(t: Fixture) -> Result<()> {
    let (messages, probe) = (numbered("job", 5), t.probe());
    let consumer = t.group(&LOG, "workers").await?.retry(RetryPolicy::new().attempts(1));
    t.publish(&LOG, &messages).await?;
    let refusing = probe.deciding(|_| Err(HandlerError::permanent("refused")));
    consumer.on_raw(&LOG, refusing).run_until(t.dead_letters(&LOG, "workers", 5)).await?;
    // It stands for a member that was killed, and whose session has yet to end.
    let member: StreamConsumer = client(&t)?.set("enable.auto.commit", "false").create()?;
    member.subscribe(&[&name(&t)])?;
    let has_joined = async || {
        let _ = tokio::time::timeout(Duration::from_millis(100), member.recv()).await;
        Ok((member.assignment()?.count() > 0).then_some(()))
    };
    t.eventually("the member to join", has_joined).await?;
    let leaving = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        drop(member);
    };
    let log = LOG;
    tokio::join!(t.bus().delete_group(&log, "workers"), leaving).0?;
    ensure!(committed(&t, &name(&t))?.0 == Offset::Invalid);
    drain(&t, "", &messages).await?;
    ensure!(t.dead_letters(&LOG, "workers", 0).await?.is_empty());
    Ok(())
}
