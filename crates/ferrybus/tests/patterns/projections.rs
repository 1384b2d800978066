use std::future::pending;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus::eventstore::ReadModel;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::sqlx::Any;
use ferrybus::{ErrorKind, Message, Topic};
use futures_util::future::join_all;

use crate::account::{Account, Balances, balances, moves, open};
use crate::common::eventually;
use crate::{Background, count, is_sqlite, load_version_1, on_each};

const LIMIT: Duration = Duration::from_secs(90);

fn follow(model: &ReadModel<Any>) -> Background {
    Background::new(model.clone().run_until(pending::<()>()))
}

async fn caught_up(model: &ReadModel<Any>) {
    eventually("the projection", async || {
        let progress = model.progress().await.expect("progress");
        assert_eq!(progress.error, None);
        progress.done == progress.total && !progress.is_rebuilding
    })
    .await;
}

#[tokio::test]
async fn an_event_that_commits_late_is_not_skipped_and_holds_up_no_other() {
    on_each(async |pool| {
        if is_sqlite(&pool).await {
            return;
        }
        let (store, accounts) = open(&pool).await;
        let model = store.project(Balances::<1>::default()).await.unwrap();
        let (_running, mut slow) = (follow(&model), pool.begin().await.unwrap());
        accounts.stream("a").within(&mut slow).execute(&1).await.unwrap();
        let mut undone = pool.begin().await.unwrap();
        accounts.stream("c").within(&mut undone).execute(&3).await.unwrap();
        undone.rollback().await.unwrap();
        accounts.stream("b").execute(&2).await.unwrap();
        model.wait_for::<Account>("b", 1, LIMIT).await.unwrap();
        assert_eq!(balances(&pool).await, [2]);
        slow.commit().await.unwrap();
        model.wait_for::<Account>("a", 1, LIMIT).await.unwrap();
        assert_eq!(balances(&pool).await, [1, 2]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rebuild_under_writes_equals_the_live_tables_which_never_go_back() {
    for is_inline in [false, true] {
        on_each(async |pool| {
            let (store, accounts) = open(&pool).await;
            let ids = ["a", "b", "c", "d"];
            for id in ids {
                accounts.stream(id).append(0, &moves(1..=200)).await.unwrap();
            }
            let model = match is_inline {
                true => store.project_inline(Balances::<1>::default()).await.unwrap(),
                false => store.project(Balances::<1>::default()).await.unwrap(),
            };
            let _instances = [follow(&model), follow(&model)];
            caught_up(&model).await;
            let rebuilt = tokio::sync::OnceCell::new();
            let write = async |(place, id): (usize, &str)| {
                let mut cents = 0;
                while cents == 0 || !rebuilt.initialized() {
                    let done = accounts.stream(id).execute(&1).await.unwrap();
                    if !is_inline {
                        model.wait_for::<Account>(id, done.version, LIMIT).await.unwrap();
                    }
                    cents = done.state.cents;
                    assert_eq!(balances(&pool).await[place], cents);
                }
                cents
            };
            let rebuild = async {
                let mut reports = Vec::new();
                model.rebuild(|progress| reports.push(progress.done)).await.unwrap();
                assert!(reports.is_sorted() && reports.last() >= Some(&800), "{reports:?}");
                rebuilt.set(()).unwrap();
            };
            let (written, ()) =
                tokio::join!(join_all(ids.into_iter().enumerate().map(write)), rebuild);
            assert_eq!(balances(&pool).await, written);
            model.rebuild(|_| {}).await.unwrap();
            assert_eq!(balances(&pool).await, written);
            assert_eq!(count(&pool, "ferrybus_projections").await, 1);
        })
        .await;
    }
}

#[tokio::test]
async fn a_failing_event_is_named_and_nothing_passes_it() {
    on_each(async |pool| {
        let ((store, accounts), projection) = (open(&pool).await, Balances::<1>::default());
        let refuses = projection.refuses_13.clone();
        refuses.store(true, Ordering::SeqCst);
        accounts.stream("a").append(0, &moves([1, 2, 13, 4])).await.unwrap();
        let model = store.project(projection).await.unwrap();
        let _running = follow(&model);
        let error = async || model.progress().await.unwrap().error.unwrap_or_default();
        eventually("the error", async || {
            error().await.contains("event 3 of account \"a\": unlucky")
        })
        .await;
        let late = model.wait_for::<Account>("a", 3, Duration::from_millis(20)).await.unwrap_err();
        assert_eq!((late.kind(), balances(&pool).await), (ErrorKind::Timeout, vec![3]));
        refuses.store(false, Ordering::SeqCst);
        model.wait_for::<Account>("a", 4, LIMIT).await.unwrap();
        assert_eq!((error().await, balances(&pool).await), (String::new(), vec![20]));
    })
    .await;
}

#[tokio::test]
async fn an_inline_projection_commits_with_its_events_and_adds_those_of_other_writers() {
    on_each(async |pool| {
        let ((store, accounts), (_, unaware)) = (open(&pool).await, open(&pool).await);
        let projection = Balances::<1>::default();
        projection.refuses_13.store(true, Ordering::SeqCst);
        let model = store.project_inline(projection).await.unwrap();
        for id in ["a", "b"] {
            unaware.stream(id).execute(&1).await.unwrap();
        }
        accounts.stream("a").execute(&2).await.unwrap();
        accounts.stream("a").execute(&13).await.unwrap_err();
        assert_eq!((balances(&pool).await, count(&pool, "ferrybus_events").await), (vec![3], 3));
        let _running = follow(&model);
        caught_up(&model).await;
        assert_eq!(balances(&pool).await, [3, 1]);
        // The projection ignores an SQL error on this one, which only SQLite forgives.
        let is_stored = accounts.stream("a").execute(&-1).await.is_ok();
        assert_eq!(count(&pool, "ferrybus_events").await, 3 + i64::from(is_stored));
    })
    .await;
}

#[tokio::test]
async fn a_projection_of_schema_1_goes_on_and_serves_until_its_next_version_is_built() {
    on_each(async |pool| {
        load_version_1(&pool, "eventstore").await;
        let (store, _) = open(&pool).await;
        let old = store.project(Balances::<1>::default()).await.unwrap();
        let new = store.project(Balances::<2>::default()).await.unwrap();
        let _old = follow(&old);
        caught_up(&old).await;
        assert!(new.progress().await.unwrap().is_rebuilding);
        assert_eq!(balances(&pool).await, [305]);
        let _new = follow(&new);
        caught_up(&new).await;
        store.project(Balances::<1>::default()).await.unwrap();
        assert_eq!(balances(&pool).await, [610]);
        let changed = store.project_inline(Balances::<2>::default()).await.unwrap_err();
        assert!(changed.to_string().contains("raise its VERSION"), "{changed}");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs postgres, postgres-tls"]
async fn a_projection_and_a_relay_go_on_after_a_restore_to_another_server() {
    let url = crate::common::postgres().await;
    let (bus, topic) = (ferrybus::connect("memory://").await.unwrap(), Topic::unordered("t"));
    bus.provision(&topic, "g").await.unwrap();
    let deposit = async |url: &str| {
        let pool = ferrybus::database::connect(url).await.unwrap();
        let ((store, accounts), outbox) =
            (open(&pool).await, Outbox::open(pool.clone()).await.unwrap());
        let (model, mut tx) =
            (store.project(Balances::<1>::default()).await.unwrap(), store.begin().await.unwrap());
        accounts.stream("a").within(&mut tx).execute(&1).await.unwrap();
        tx.publish_message(&topic, Message::default()).await.unwrap();
        tx.commit().await.unwrap();
        let _running = follow(&model);
        caught_up(&model).await;
        let is_empty = async || count(&pool, "ferrybus_outbox").await == 0;
        outbox.relay(&bus).run_until(eventually("the relay", is_empty)).await.unwrap();
        balances(&pool).await
    };
    deposit(&url).await;
    let copy = "../../scripts/brokers control postgres pg_dump --schema $0 |
                ../../scripts/brokers control postgres-tls psql --quiet --set ON_ERROR_STOP=1";
    let schema = url.rsplit("%3D").next().unwrap();
    let copied = std::process::Command::new("sh").args(["-c", copy, schema]).output().unwrap();
    assert!(copied.status.success(), "{copied:?}");
    assert_eq!(deposit(&url.replace(":15432", ":15433")).await, [2]);
    assert_eq!(bus.counts("t", "g").await.unwrap().backlog, Some(2));
}
