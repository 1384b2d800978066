//! People's keys as they are stored: in the clear, or wrapped by a key of the application's.

use std::fmt;

use chacha20poly1305::aead::{Aead, Generate, KeyInit, Payload};
use chacha20poly1305::{Key, XChaCha20Poly1305, XNonce};
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Connections, Database, Dialect, Statement, commit, in_time, script};
use sha2::{Digest, Sha256};
use sqlx::Pool;
use uuid::Uuid;

use super::KEYS_SCHEMA;

const KEY_BYTES: usize = 32;
const WRAPPED_FORMAT: u8 = 1;
const FINGERPRINT_BYTES: usize = 8;
const NONCE_BYTES: usize = 24;

#[derive(Clone)]
struct WrappingKey {
    fingerprint: [u8; FINGERPRINT_BYTES],
    cipher: XChaCha20Poly1305,
}

impl WrappingKey {
    fn new(key: [u8; KEY_BYTES]) -> Self {
        let hash = Sha256::new().chain_update("ferrybus wrapping key").chain_update(key).finalize();
        let fingerprint = std::array::from_fn(|place| hash[place]);
        Self { fingerprint, cipher: XChaCha20Poly1305::new(&key.into()) }
    }

    /// What every key that it has wrapped starts with.
    fn header(&self) -> Vec<u8> {
        [&[WRAPPED_FORMAT][..], &self.fingerprint].concat()
    }
}

/// Keys that your application keeps outside the database, and that wrap each person's key. The
/// database, its backups and its logs then hold no key that opens anything.
///
/// Use its [`seal`](Self::seal) and [`reveal`](Self::reveal) in place of the transaction's own.
/// Erasing needs no keyring.
#[derive(Clone)]
pub struct Keyring {
    /// The first wraps, and all unwrap. With none, keys are stored in the clear.
    keys: Vec<WrappingKey>,
}

pub(super) static NO_KEYRING: Keyring = Keyring { keys: Vec::new() };

pub(super) fn new_id() -> String {
    Uuid::now_v7().simple().to_string()
}

/// A page that splits or changes would otherwise leave copies of its keys in SQLite's file.
pub(super) async fn overwrite_deleted<DB: Database>(connection: &mut DB::Connection) -> Result<()> {
    match DB::dialect(connection) {
        Dialect::Sqlite => script::<DB>(connection, "PRAGMA secure_delete = ON").await,
        _ => Ok(()),
    }
}

impl Keyring {
    /// `key` must be 32 random bytes. If it is lost, everyone is erased.
    pub fn new(key: [u8; KEY_BYTES]) -> Self {
        Self { keys: vec![WrappingKey::new(key)] }
    }

    /// Adds a key that only unwraps, for a rotation.
    #[must_use]
    pub fn also(mut self, key: [u8; KEY_BYTES]) -> Self {
        self.keys.push(WrappingKey::new(key));
        self
    }

    /// Wraps with its first key every stored key that is in the clear or under another, and returns
    /// how many there were. It commits a few hundred at a time, so it is safe to interrupt and repeat.
    pub async fn rewrap<DB: Database>(&self, pool: &Pool<DB>) -> Result<u64> {
        let connections = Connections::open(pool.clone()).await?;
        connections.migrate(&KEYS_SCHEMA).await?;
        let (mut after, mut count) = (Some(String::new()), 0);
        while let Some(start) = after {
            let mut session = connections.session().await?;
            let mut tx = session.begin_read_committed().await?;
            after = in_time(self.rewrap_page::<DB>(&mut tx, &start, &mut count)).await?;
            commit(tx).await?;
        }
        let forget = Statement::new("DELETE FROM ferrybus_key_wrappers WHERE fingerprint <> $1");
        connections.run(forget.bytes(&self.keys[0].fingerprint[..])).await.map(|_| count)
    }

    /// Returns the last id of the page, or `None` at the end.
    async fn rewrap_page<DB: Database>(
        &self,
        connection: &mut DB::Connection,
        after: &str,
        count: &mut u64,
    ) -> Result<Option<String>> {
        self.claim_database::<DB>(connection).await?;
        overwrite_deleted::<DB>(connection).await?;
        let sql = "SELECT id, secret FROM ferrybus_keys WHERE id > $1 ORDER BY id LIMIT 500";
        let page = Statement::new(sql).text(after).on::<DB>(connection).await?;
        for row in &page {
            let (id, Some(stored)) = (row.string(0)?, row.bytes(1)?) else { continue };
            if stored.len() == KEY_BYTES || !stored.starts_with(&self.keys[0].header()) {
                // An erasure may have come in between.
                let sql =
                    "UPDATE ferrybus_keys SET secret = $2 WHERE id = $1 AND secret IS NOT NULL";
                let wrapped = self.wrap(&id, &self.unwrap(&id, stored)?)?;
                Statement::new(sql).text(&*id).bytes(&wrapped[..]).on::<DB>(connection).await?;
                *count += 1;
            }
        }
        page.last().map(|row| row.string(0)).transpose()
    }

    /// Refuses to store keys that the database's other users could not read, or that they would
    /// have wrapped.
    async fn claim_database<DB: Database>(&self, connection: &mut DB::Connection) -> Result<()> {
        let all = Statement::new("SELECT fingerprint FROM ferrybus_key_wrappers");
        let known = all.on::<DB>(connection).await?;
        let known: Vec<_> = known.iter().map(|row| row.bytes(0)).collect::<Result<_>>()?;
        let is_known = |key: &WrappingKey| known.iter().flatten().any(|it| *it == key.fingerprint);
        if !known.is_empty() && !self.keys.iter().any(is_known) {
            return Err(self.wrong_key());
        }
        if let Some(first) = self.keys.first().filter(|first| !is_known(first)) {
            let add = Statement::new(
                "INSERT INTO ferrybus_key_wrappers VALUES ($1) ON CONFLICT DO NOTHING",
            );
            add.bytes(&first.fingerprint[..]).on::<DB>(connection).await?;
        }
        Ok(())
    }

    fn wrong_key(&self) -> Error {
        let text = match self.keys.is_empty() {
            true => "this database's keys are wrapped, so use a `Keyring` to seal and reveal",
            false => "this database's keys are wrapped by a key that the keyring lacks",
        };
        Error::new(ErrorKind::Config, text)
    }

    fn wrap(&self, id: &str, secret: &[u8]) -> Result<Vec<u8>> {
        let Some(key) = self.keys.first() else { return Ok(secret.to_vec()) };
        let nonce = XNonce::generate();
        let wrapped = key.cipher.encrypt(&nonce, Payload { msg: secret, aad: id.as_bytes() });
        let wrapped = wrapped.map_err(|_| Error::new(ErrorKind::Other, "cannot wrap a key"))?;
        Ok([&key.header()[..], &nonce, &wrapped].concat())
    }

    /// A key that was stored in the clear is returned as it is.
    pub(super) fn unwrap(&self, id: &str, stored: Vec<u8>) -> Result<Vec<u8>> {
        if stored.len() == KEY_BYTES {
            return Ok(stored);
        }
        let found =
            self.keys.iter().find_map(|key| Some((key, stored.strip_prefix(&*key.header())?)));
        let (key, rest) = found.ok_or_else(|| self.wrong_key())?;
        let secret = rest.split_first_chunk::<NONCE_BYTES>().and_then(|(nonce, wrapped)| {
            key.cipher.decrypt(nonce.into(), Payload { msg: wrapped, aad: id.as_bytes() }).ok()
        });
        secret.ok_or_else(|| {
            Error::new(ErrorKind::Format, "a stored key has been damaged or changed")
        })
    }

    /// Returns a person's key and its id, and makes one if they have none.
    pub(super) async fn key_of<DB: Database>(
        &self,
        connection: &mut DB::Connection,
        person: &str,
    ) -> Result<(String, Vec<u8>)> {
        let find = Statement::new("SELECT id, secret FROM ferrybus_keys WHERE person = $1");
        let mut rows = find.text(person).on::<DB>(connection).await?;
        if rows.is_empty() {
            self.claim_database::<DB>(connection).await?;
            overwrite_deleted::<DB>(connection).await?;
            let sql = "INSERT INTO ferrybus_keys VALUES ($1, $2, $3, NULL)
                       ON CONFLICT (person) DO UPDATE SET person = excluded.person RETURNING id, secret";
            let id = new_id();
            let stored = self.wrap(&id, &Key::generate())?;
            let make = Statement::new(sql).text(&*id).text(person).bytes(&stored[..]);
            rows = make.on::<DB>(connection).await?;
        }
        let erased =
            || Error::new(ErrorKind::Conflict, format!("person {person:?} has been erased"));
        let row = rows.pop().ok_or_else(erased)?;
        let id = row.string(0)?;
        self.unwrap(&id, row.bytes(1)?.ok_or_else(erased)?).map(|secret| (id, secret))
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyring").field("keys", &self.keys.len()).finish()
    }
}
