//! Data that is encrypted with one person's key, and erased by destroying that key.

use std::convert::Infallible;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use chacha20poly1305::aead::{Aead, Generate, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use ferrybus_database::{Database, Statement};
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::Transaction;

use super::keyring::{Keyring, NO_KEYRING, new_id, overwrite_deleted};
use crate::id::check_id;

const FORMAT: &str = "1";

/// A `T` that only its person's key opens. It is text that is safe to copy anywhere: into an
/// event, a snapshot, a read model, a message or a saga.
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub struct Personal<T> {
    /// The format, the key's id, the nonce and the ciphertext, with dots between.
    text: String,
    #[serde(skip)]
    holds: PhantomData<fn() -> T>,
}

/// What a [`Personal`] holds today.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Revealed<T> {
    /// What was sealed.
    Value(T),
    /// Its person has been erased.
    Erased,
}

/// Personal data, through a transaction on the database that has the [keys](crate::eventstore::KEYS_SCHEMA).
///
/// A person's id is stored in the clear and outlives the erasure, so use an opaque one. These
/// methods store keys in the clear, and those of a [`Keyring`] store them wrapped.
pub trait PersonalExt: sealed::Sealed {
    /// Encrypts a value. A person's first value makes their key, so commit before the value is
    /// stored elsewhere. A person who has been erased is refused, with [`ErrorKind::Conflict`].
    fn seal<'a, T: Serialize>(
        &'a mut self,
        person: &'a str,
        value: &T,
    ) -> BoxFuture<'a, Result<Personal<T>>>;

    /// Decrypts a value. One that was tampered with, or whose key is not here, is an error.
    fn reveal<'a, T: DeserializeOwned>(
        &'a mut self,
        personal: &'a Personal<T>,
    ) -> BoxFuture<'a, Result<Revealed<T>>>;

    /// Destroys a person's key, and with it every copy of what was sealed for them. It cannot be undone.
    ///
    /// It returns `false` if this database held no key for them, as after a mistyped id. Either way,
    /// nothing more can be sealed for that id.
    fn erase<'a>(&'a mut self, person: &'a str) -> BoxFuture<'a, Result<bool>>;
}

mod sealed {
    pub trait Sealed: Send {}
    impl<DB: super::Database> Sealed for super::Transaction<'_, DB> {}
}

impl<DB: Database> PersonalExt for Transaction<'_, DB> {
    fn seal<'a, T: Serialize>(
        &'a mut self,
        person: &'a str,
        value: &T,
    ) -> BoxFuture<'a, Result<Personal<T>>> {
        NO_KEYRING.seal(self, person, value)
    }

    fn reveal<'a, T: DeserializeOwned>(
        &'a mut self,
        personal: &'a Personal<T>,
    ) -> BoxFuture<'a, Result<Revealed<T>>> {
        NO_KEYRING.reveal(self, personal)
    }

    fn erase<'a>(&'a mut self, person: &'a str) -> BoxFuture<'a, Result<bool>> {
        let connection = &mut **self;
        Box::pin(async move {
            check_id("a person", person)?;
            overwrite_deleted::<DB>(connection).await?;
            let key = Statement::new(
                "SELECT id FROM ferrybus_keys WHERE person = $1 AND secret IS NOT NULL",
            );
            let had_key = !key.text(person).on::<DB>(connection).await?.is_empty();
            let sql = "INSERT INTO ferrybus_keys VALUES ($1, $2, NULL, {now}) ON CONFLICT (person)
                       DO UPDATE SET secret = NULL, erased_at = coalesce(ferrybus_keys.erased_at, {now})";
            Statement::new(sql)
                .text(&*new_id())
                .text(person)
                .on::<DB>(connection)
                .await
                .map(|_| had_key)
        })
    }
}

impl Keyring {
    /// As [`PersonalExt::seal`]. A new key is stored wrapped.
    pub fn seal<'a, DB: Database, T: Serialize>(
        &'a self,
        tx: &'a mut Transaction<'_, DB>,
        person: &'a str,
        value: &T,
    ) -> BoxFuture<'a, Result<Personal<T>>> {
        let (connection, plain) = (&mut **tx, serde_json::to_vec(value));
        Box::pin(async move {
            check_id("a person", person)?;
            let (id, secret) = self.key_of::<DB>(connection, person).await?;
            let text = plain.map_err(Into::into).and_then(|plain| encrypt(&id, &secret, &plain));
            let unfit =
                |cause| Error::new(ErrorKind::InvalidMessage, format!("cannot seal: {cause}"));
            Ok(Personal { text: text.map_err(unfit)?, holds: PhantomData })
        })
    }

    /// As [`PersonalExt::reveal`], for a key that is stored wrapped or in the clear.
    pub fn reveal<'a, DB: Database, T: DeserializeOwned>(
        &'a self,
        tx: &'a mut Transaction<'_, DB>,
        personal: &'a Personal<T>,
    ) -> BoxFuture<'a, Result<Revealed<T>>> {
        let connection = &mut **tx;
        Box::pin(async move {
            let unreadable = |kind, cause: &dyn fmt::Display| {
                Error::new(kind, format!("cannot reveal personal data: {cause}"))
            };
            let [FORMAT, id, nonce, sealed] = Vec::from_iter(personal.text.splitn(4, '.'))[..]
            else {
                return Err(unreadable(ErrorKind::Format, &"its format is unknown"));
            };
            let key = Statement::new("SELECT secret FROM ferrybus_keys WHERE id = $1").text(id);
            let missing = || unreadable(ErrorKind::NotFound, &"its key is not in this database");
            let Some(stored) =
                key.on::<DB>(connection).await?.pop().ok_or_else(missing)?.bytes(0)?
            else {
                return Ok(Revealed::Erased);
            };
            let plain = decrypt(id, &self.unwrap(id, stored)?, nonce, sealed)
                .map_err(|_| unreadable(ErrorKind::Format, &"it has been damaged or changed"))?;
            // serde's own words would quote the data.
            let other = |_| unreadable(ErrorKind::Format, &"it holds a value of another type");
            serde_json::from_slice(&plain).map(Revealed::Value).map_err(other)
        })
    }
}

fn encrypt(id: &str, secret: &[u8], plain: &[u8]) -> Result<String, BoxError> {
    let (cipher, nonce) = (XChaCha20Poly1305::new_from_slice(secret)?, XNonce::generate());
    let sealed = cipher.encrypt(&nonce, Payload { msg: plain, aad: id.as_bytes() })?;
    Ok([FORMAT, id, &BASE64.encode(nonce), &BASE64.encode(sealed)].join("."))
}

fn decrypt(id: &str, secret: &[u8], nonce: &str, sealed: &str) -> Result<Vec<u8>, BoxError> {
    let (nonce, sealed) = (XNonce::try_from(&BASE64.decode(nonce)?[..])?, BASE64.decode(sealed)?);
    let cipher = XChaCha20Poly1305::new_from_slice(secret)?;
    Ok(cipher.decrypt(&nonce, Payload { msg: &sealed, aad: id.as_bytes() })?)
}

/// Reads what [`Display`](fmt::Display) wrote, as from a column of a read model.
impl<T> FromStr for Personal<T> {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self { text: text.to_owned(), holds: PhantomData })
    }
}

impl<T> fmt::Display for Personal<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl<T> fmt::Debug for Personal<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Personal").field(&self.text).finish()
    }
}

impl<T> Clone for Personal<T> {
    fn clone(&self) -> Self {
        Self { text: self.text.clone(), holds: PhantomData }
    }
}

/// Copies of one sealing are equal. Two sealings of the same value are not.
impl<T> PartialEq for Personal<T> {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl<T> Eq for Personal<T> {}
