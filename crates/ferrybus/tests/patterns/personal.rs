use ferrybus::ErrorKind;
use ferrybus::eventstore::{Keyring, Personal, PersonalExt, Revealed, Snapshots};
use ferrybus::sqlx;

use crate::account::{Event, open};
use crate::{common, connect, count, load_version_1, on_each, run};

#[tokio::test]
async fn erasing_a_person_leaves_their_streams_loadable_and_others_readable() {
    on_each(async |pool| {
        let (_, plain) = open(&pool).await;
        let quick = plain.clone().snapshots(Snapshots::version(1).every(1));
        let mut tx = pool.begin().await.unwrap();
        for (person, name) in [("1", "Ada Lovelace"), ("2", "Bo Diddley")] {
            let events = [
                Event::Named(tx.seal(person, &name.to_owned()).await.unwrap()),
                Event::Moved { cents: 5 },
            ];
            quick.stream(person).within(&mut tx).append(0, &events).await.unwrap();
        }
        assert!(tx.erase("1").await.unwrap() && !tx.erase("nobody").await.unwrap());
        for (person, expected) in
            [("1", Revealed::Erased), ("2", Revealed::Value("Bo Diddley".into()))]
        {
            for accounts in [&plain, &quick] {
                let state = accounts.stream(person).within(&mut tx).load().await.unwrap().state;
                assert_eq!(
                    (state.cents, &tx.reveal(&state.holder.unwrap()).await.unwrap()),
                    (5, &expected)
                );
            }
        }
        assert_eq!(tx.seal("1", &0).await.unwrap_err().kind(), ErrorKind::Conflict);
        tx.commit().await.unwrap();
        assert_eq!(count(&pool, "ferrybus_events WHERE data LIKE '%Lovelace%'").await, 0);
        assert_eq!(count(&pool, "ferrybus_keys WHERE secret IS NOT NULL").await, 1);
    })
    .await;
}

#[tokio::test]
async fn a_value_of_format_1_opens_and_a_changed_one_does_not_pass_for_erased() {
    on_each(async |pool| {
        load_version_1(&pool, "keys").await;
        open(&pool).await;
        let sealed = sqlx::query_scalar("SELECT what FROM effects").fetch_one(&pool);
        let (sealed, mut tx): (String, _) = (sealed.await.unwrap(), pool.begin().await.unwrap());
        let mut reveal = async |text: &str| {
            tx.reveal(&text.parse::<Personal<String>>().unwrap())
                .await
                .map_err(|error| error.kind())
        };
        assert_eq!(reveal(&sealed).await, Ok(Revealed::Value("Ada".into())));
        assert_eq!(reveal(&sealed.replace(".k1.", ".k2.")).await, Ok(Revealed::Erased));
        assert_eq!(reveal(&sealed.replace(".k1.", ".k3.")).await, Err(ErrorKind::NotFound));
        assert_eq!(reveal(&sealed.replace(".AAAA", ".BAAA")).await, Err(ErrorKind::Format));
        assert_eq!(reveal("Ada").await, Err(ErrorKind::Format));
    })
    .await;
}

#[tokio::test]
async fn an_erased_key_is_gone_from_the_file_of_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/app.db", folder.path().display());
    let holds = |secret: &[u8]| {
        let files =
            std::fs::read_dir(&folder).unwrap().map(|file| std::fs::read(file.unwrap().path()));
        files.into_iter().any(|bytes| bytes.unwrap().windows(32).any(|window| window == secret))
    };
    let pool = ferrybus::database::connect(&url).await.unwrap();
    open(&pool).await;
    let mut tx = pool.begin().await.unwrap();
    for person in 0..300 {
        tx.seal(&person.to_string(), &0).await.unwrap();
    }
    tx.commit().await.unwrap();
    let secret = sqlx::query_scalar("SELECT secret FROM ferrybus_keys WHERE person = '7'");
    let secret: Vec<u8> = secret.fetch_one(&pool).await.unwrap();
    assert!(holds(&secret));
    let mut tx = pool.begin().await.unwrap();
    tx.erase("7").await.unwrap();
    tx.commit().await.unwrap();
    run(&pool, "PRAGMA wal_checkpoint(TRUNCATE)").await;
    assert!(!holds(&secret));
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn no_key_is_among_the_statistics_of_postgres() {
    let url = common::postgres().await;
    let pool = connect(&url).await;
    run(&pool, "CREATE TABLE effects (what text)").await;
    load_version_1(&pool, "keys").await;
    let more = "INSERT INTO ferrybus_keys SELECT n, 'p' || n, sha256(int4send(n)) FROM generate_series(1, 50) AS n";
    run(&pool, &format!("{more}; ANALYZE ferrybus_keys")).await;
    let samples = "pg_stats WHERE schemaname = current_schema AND tablename = 'ferrybus_keys' AND attname = 'secret'";
    assert_eq!(count(&pool, samples).await, 1);
    open(&pool).await;
    assert_eq!(count(&pool, samples).await, 0);
    run(&pool, "ANALYZE ferrybus_keys").await;
    assert_eq!(count(&pool, samples).await, 0);
}

#[tokio::test]
async fn a_keyring_wraps_old_and_new_keys_and_can_be_rotated() {
    on_each(async |pool| {
        open(&pool).await;
        let (first, second) = (Keyring::new([1; 32]), Keyring::new([2; 32]));
        let mut tx = pool.begin().await.unwrap();
        let old = tx.seal("old", &1).await.unwrap();
        let (new, gone) = (
            first.seal(&mut tx, "new", &2).await.unwrap(),
            first.seal(&mut tx, "gone", &3).await.unwrap(),
        );
        tx.erase("gone").await.unwrap();
        for refused in [
            tx.seal("clear", &0).await.map(drop),
            second.seal(&mut tx, "other", &0).await.map(drop),
            tx.reveal(&new).await.map(drop),
            second.reveal(&mut tx, &new).await.map(drop),
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::Config);
        }
        tx.commit().await.unwrap();
        let secret = sqlx::query_scalar::<_, Vec<u8>>(
            "SELECT secret FROM ferrybus_keys WHERE person = 'old'",
        );
        let clear = secret.fetch_one(&pool).await.unwrap();

        assert_eq!(
            [first.rewrap(&pool).await.unwrap(), first.rewrap(&pool).await.unwrap()],
            [1, 0]
        );
        assert_eq!(second.clone().also([1; 32]).rewrap(&pool).await.unwrap(), 2);
        let stored = sqlx::query_scalar::<_, Vec<u8>>(
            "SELECT secret FROM ferrybus_keys WHERE secret IS NOT NULL",
        );
        assert!(
            !stored
                .fetch_all(&pool)
                .await
                .unwrap()
                .concat()
                .windows(32)
                .any(|window| window == clear)
        );
        let mut tx = pool.begin().await.unwrap();
        for (personal, expected) in
            [(&old, Revealed::Value(1)), (&new, Revealed::Value(2)), (&gone, Revealed::Erased)]
        {
            assert_eq!(second.reveal(&mut tx, personal).await.unwrap(), expected);
        }
        assert!(
            first.reveal(&mut tx, &old).await.is_err()
                && first.seal(&mut tx, "late", &0).await.is_err()
        );
    })
    .await;
}
