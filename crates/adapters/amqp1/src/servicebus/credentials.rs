//! Connection strings, and the shared access signatures made from their keys.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrybus_core::Result;
use ferrybus_core::adapter::errors::bad_url;
use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::percent_decode_str;
use sha2::Sha256;
use url::Url;
use url::form_urlencoded::byte_serialize;

pub(super) const VARIABLE: &str = "SERVICEBUS_CONNECTION_STRING";

#[derive(Clone)]
enum Secret {
    Key {
        name: String,
        signer: Box<Hmac<Sha256>>,
    },
    /// One that someone else signed.
    Signature(String),
}

#[derive(Clone)]
pub(crate) struct Credentials {
    pub host: String,
    pub port: Option<u16>,
    /// It has no TLS.
    pub is_emulator: bool,
    secret: Secret,
}

fn key(name: &str, key: &str) -> Result<Secret> {
    // The key's text signs as it is, although it looks like base64.
    let signer =
        Hmac::new_from_slice(key.as_bytes()).map_err(|cause| bad_url(cause).with_source(cause))?;
    Ok(Secret::Key { name: name.to_owned(), signer: Box::new(signer) })
}

fn host_of(namespace: &str) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
    match namespace.trim_end_matches('/').to_ascii_lowercase() {
        name if name.is_empty() || !name.chars().all(is_plain) => {
            Err(bad_url("name a namespace, as in `servicebus://shop`, or give a connection string"))
        }
        name if name.contains('.') => Ok(name),
        name => Ok(format!("{name}.servicebus.windows.net")),
    }
}

impl Credentials {
    /// `address` is a connection string, `KEY_NAME:KEY@NAMESPACE`, or the namespace of `from_environment`.
    pub(super) fn read(address: &str, from_environment: Option<String>) -> Result<Self> {
        if address.contains(';') {
            return Self::parse(address);
        } else if let Some((user, namespace)) = address.rsplit_once('@') {
            let (name, secret) =
                user.split_once(':').ok_or_else(|| bad_url("write `KEY_NAME:KEY@NAMESPACE`"))?;
            let [name, secret] =
                [name, secret].map(|part| percent_decode_str(part).decode_utf8_lossy());
            let (host, secret) = (host_of(namespace)?, key(&name, &secret)?);
            return Ok(Self { host, port: None, is_emulator: false, secret });
        }
        let host = host_of(address)?;
        let text = from_environment.ok_or_else(|| {
            bad_url(format_args!(
                "it has no key; set {VARIABLE}, or write `KEY_NAME:KEY@NAMESPACE`"
            ))
        })?;
        match Self::parse(&text)? {
            credentials if host_of(&credentials.host)? == host => Ok(credentials),
            other => {
                Err(bad_url(format_args!("{VARIABLE} is for {}, and not for {host}", other.host)))
            }
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let pairs = text.split(';').filter_map(|part| part.split_once('='));
        let fields: HashMap<_, _> =
            pairs.map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim())).collect();
        let field = |name: &str| fields.get(&name.to_ascii_lowercase()).copied();
        let lacks = |name| bad_url(format_args!("the connection string has no usable {name}"));
        if field("EntityPath").is_some() {
            return Err(bad_url(
                "the connection string is for one entity; use one for the namespace",
            ));
        }
        let endpoint = field("Endpoint")
            .and_then(|text| Url::parse(text).ok())
            .ok_or_else(|| lacks("Endpoint"))?;
        let secret = match (
            field("SharedAccessKeyName"),
            field("SharedAccessKey"),
            field("SharedAccessSignature"),
        ) {
            (Some(name), Some(secret), _) => key(name, secret)?,
            (_, _, Some(signature)) => Secret::Signature(signature.to_owned()),
            _ => return Err(lacks("SharedAccessKeyName and SharedAccessKey")),
        };
        Ok(Self {
            host: endpoint.host_str().ok_or_else(|| lacks("Endpoint"))?.to_ascii_lowercase(),
            port: endpoint.port(),
            is_emulator: field("UseDevelopmentEmulator")
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
            secret,
        })
    }

    /// A token for this resource and all below it, until this many seconds after 1970.
    pub(super) fn sign(&self, resource: &str, expiry: u64) -> String {
        let (name, signer) = match &self.secret {
            Secret::Key { name, signer } => (name, signer),
            Secret::Signature(signature) => return signature.clone(),
        };
        let escape = |text: &str| String::from_iter(byte_serialize(text.as_bytes()));
        let resource = escape(resource);
        let digest = (**signer).clone().chain_update(format!("{resource}\n{expiry}")).finalize();
        let (signature, name) =
            (escape(&BASE64_STANDARD.encode(digest.into_bytes())), escape(name));
        format!("SharedAccessSignature sr={resource}&sig={signature}&se={expiry}&skn={name}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRING: &str = "Endpoint=sb://Shop.servicebus.windows.net/;SharedAccessKeyName=root;SharedAccessKey=a+b/c=";

    #[test]
    fn each_form_signs_as_openssl_does() {
        let forms = [
            (STRING, None),
            ("root:a+b%2Fc=@shop", None),
            ("shop/", Some(format!("{STRING};\r\n"))),
        ];
        for (address, variable) in forms {
            let credentials = Credentials::read(address, variable).unwrap();
            assert_eq!(
                (&*credentials.host, credentials.is_emulator),
                ("shop.servicebus.windows.net", false)
            );
            assert_eq!(
                credentials.sign("amqps://shop/orders", 1),
                "SharedAccessSignature sr=amqps%3A%2F%2Fshop%2Forders&sig=wYYRwOMNUYX12EjKRIkIkHcLi%2FnEBcJl7y1go0sVkkM%3D&se=1&skn=root"
            );
        }
    }

    #[test]
    fn a_mistake_is_named_and_the_key_is_not_shown() {
        for (address, variable, words) in [
            ("shop", None, VARIABLE),
            ("other", Some(STRING), "is for shop."),
            ("SharedAccessKey=a+b/c=", None, "name a namespace"),
            ("SharedAccessKeyName=root;SharedAccessKey=a+b/c=", None, "Endpoint"),
            (&format!("{STRING};EntityPath=q"), None, "one entity"),
        ] {
            let problem =
                Credentials::read(address, variable.map(String::from)).err().unwrap().to_string();
            assert!(problem.contains(words) && !problem.contains("a+b"), "{problem}");
        }
    }
}
