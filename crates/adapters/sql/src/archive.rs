//! Dead letters of any broker, in a table with indexes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{
    Archive, DeadLetterScan, DeadLetterStore, Narrowing, Resolution, async_trait, errors,
    stable_hash, unix_millis,
};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};
use ferrybus_support::replay_claimed;

use crate::Sql;
use crate::statement::{Statement, Value};

/// How long the claims of an operator that died keep others out.
const CLAIM_LIFE: Duration = Duration::from_secs(30);
const IDS_PER_QUERY: usize = 500;

fn text(text: &str) -> Value {
    Value::Text(text.to_owned())
}

fn hash(bytes: &[u8]) -> Value {
    Value::Number(stable_hash(bytes) as i64)
}

fn millis(time: SystemTime) -> Value {
    Value::Number(unix_millis(time) as i64)
}

#[async_trait]
impl Archive for Sql {
    async fn labels(&self) -> Result<Vec<String>> {
        let all = Statement::new("SELECT count(*), label FROM ferrybus_archive GROUP BY label");
        let ours = |(_, label): &(i64, String)| {
            Some(label.strip_prefix(&self.names.plain(""))?.to_owned())
        };
        Ok(self.database.pairs(all).await?.iter().filter_map(ours).collect())
    }

    fn store(
        &self,
        label: &str,
        origin: Option<Arc<dyn DeadLetterStore>>,
    ) -> Arc<dyn DeadLetterStore> {
        Arc::new(Store { sql: self.clone(), label: self.names.plain("") + label, origin })
    }
}

#[derive(Clone)]
struct Store {
    sql: Sql,
    label: String,
    origin: Option<Arc<dyn DeadLetterStore>>,
}

impl Store {
    fn search(&self, wanted: &Narrowing) -> Statement {
        let conditions = [
            (" AND kind = ", wanted.kind.map(|kind| text(kind.as_str()))),
            (" AND type_hash = ", wanted.event_type.as_ref().map(|name| hash(name.as_bytes()))),
            (" AND key_hash = ", wanted.key.as_deref().map(hash)),
            (" AND failed_at >= ", wanted.since.map(millis)),
            (" AND failed_at <= ", wanted.until.map(millis)),
        ];
        let all = Statement::new(
            "SELECT number, CAST(failed_at AS text) FROM ferrybus_archive WHERE label = ",
        )
        .value(text(&self.label));
        let set = conditions.into_iter().filter_map(|(sql, value)| Some((sql, value?)));
        set.fold(all, |search, (sql, value)| search.sql(sql).value(value))
    }

    /// Ends `statement` with a choice of rows, and runs it. `returning` follows that.
    async fn on_rows(
        &self,
        statement: Statement,
        numbers: Vec<i64>,
        returning: &'static str,
    ) -> Result<Vec<(i64, String)>> {
        if numbers.is_empty() {
            return Ok(Vec::new());
        }
        let statement = statement.sql(" number IN ").list(numbers.into_iter().map(Value::Number));
        self.sql.database.pairs(statement.sql(returning)).await
    }
}

#[async_trait]
impl DeadLetterStore for Store {
    fn replays_to_all(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.replays_to_all())
    }

    async fn scan(&self, wanted: &Narrowing) -> Result<Box<dyn DeadLetterScan>> {
        let searches = match &wanted.ids {
            None => vec![self.search(wanted)],
            Some(ids) => {
                let among = |ids: &[&String]| {
                    self.search(wanted).sql(" AND id IN ").list(ids.iter().map(|id| text(id)))
                };
                Vec::from_iter(ids.iter()).chunks(IDS_PER_QUERY).map(among).collect()
            }
        };
        let mut found = Vec::new();
        for search in searches {
            let rows = self.sql.database.pairs(search).await?;
            found.extend(
                rows.iter().map(|(number, failed_at)| (failed_at.parse::<i64>().ok(), *number)),
            );
        }
        found.sort_unstable();
        let numbers = Vec::from_iter(found.into_iter().map(|(_, number)| number));
        Ok(Box::new(Scan {
            store: self.clone(),
            unread: numbers.into_iter(),
            page: HashMap::new(),
        }))
    }

    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        let row = |letter: &DeadLetter| {
            [
                text(&self.label),
                text(letter.id()),
                text(letter.failure().kind().as_str()),
                hash(letter.event_type().unwrap_or_default().as_bytes()),
                hash(letter.message().key().map_or(&[], |key| key)),
                millis(letter.failure().last_failed_at()),
                Value::Text(letter.to_json()),
            ]
        };
        let insert = Statement::new(
            "INSERT INTO ferrybus_archive (label, id, kind, type_hash, key_hash, failed_at, letter)",
        );
        let insert = insert.rows(batch.iter().map(row)).sql(" ON CONFLICT DO NOTHING");
        vec![self.sql.database.pairs(insert).await.map(drop); batch.len()]
    }

    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        match &self.origin {
            Some(origin) => origin.deliver(batch).await,
            None => {
                vec![Err(Error::new(ErrorKind::Config, "a replay needs a broker")); batch.len()]
            }
        }
    }
}

struct Scan {
    store: Store,
    unread: std::vec::IntoIter<i64>,
    /// The number of each dead letter in the latest page.
    page: HashMap<String, i64>,
}

impl Scan {
    fn numbers<'a>(&self, letters: impl IntoIterator<Item = &'a DeadLetter>) -> Vec<i64> {
        letters.into_iter().filter_map(|letter| self.page.get(letter.id()).copied()).collect()
    }

    async fn try_resolve(
        &self,
        batch: &[DeadLetter],
        resolution: Resolution,
    ) -> Result<Vec<Result<()>>> {
        let (store, now) = (&self.store, SystemTime::now());
        let claim = Statement::new("UPDATE ferrybus_archive SET claimed_until = ")
            .value(millis(now + CLAIM_LIFE));
        let claim = claim.sql(" WHERE claimed_until < ").value(millis(now)).sql(" AND");
        let rows = store.on_rows(claim, self.numbers(batch), " RETURNING number, id").await?;
        let ids = HashSet::<&str>::from_iter(rows.iter().map(|row| &*row.1));
        let claim =
            |id| ids.contains(id).then_some(()).ok_or_else(|| errors::claimed(id, CLAIM_LIFE));
        let claims = batch.iter().map(DeadLetter::id).map(claim).collect();
        let results = replay_claimed(store, batch, claims, resolution).await;
        for (sql, is_done) in [
            ("DELETE FROM ferrybus_archive WHERE", true),
            ("UPDATE ferrybus_archive SET claimed_until = 0 WHERE", false),
        ] {
            let letters = batch
                .iter()
                .zip(&results)
                .filter(|(letter, result)| ids.contains(letter.id()) && result.is_ok() == is_done);
            store
                .on_rows(Statement::new(sql), self.numbers(letters.map(|pair| pair.0)), "")
                .await?;
        }
        Ok(results)
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let mut page = Vec::new();
        self.page.clear();
        while page.is_empty() && self.unread.len() > 0 {
            let read = Statement::new("SELECT number, letter FROM ferrybus_archive WHERE");
            let numbers = self.unread.by_ref().take(max).collect();
            for (number, json) in
                self.store.on_rows(read, numbers, " ORDER BY failed_at, number").await?
            {
                let letter = DeadLetter::from_json(json.as_bytes());
                let letter = letter
                    .map_err(|error| error.context(format_args!("row {number} of the archive")))?;
                self.page.insert(letter.id().to_owned(), number);
                page.push(letter);
            }
        }
        Ok(page)
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        self.try_resolve(batch, resolution)
            .await
            .unwrap_or_else(|error| vec![Err(error); batch.len()])
    }
}
