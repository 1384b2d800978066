//! From a PostgreSQL URL and the `PG*` variables to a pool.

mod ssl_mode;
mod tls;
mod tunnel;
mod verifier;

use std::num::NonZeroU16;

use ferrybus_core::adapter::BrokerUrl;
use ferrybus_core::adapter::errors::bad_url;
use ferrybus_core::{ErrorKind, Result};
use percent_encoding::percent_decode_str;
use sqlx::pool::PoolOptions;
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection};

use self::tls::TlsSettings;
pub(crate) use self::tls::is_certificate_error;
use self::tunnel::{REFUSED, Tunnel};
use crate::connections::Connections;
use crate::driver::Database;
use crate::error::code_of;

/// The options that sqlx reads as libpq does, and one of its own. It would log any other with its
/// value, and then ignore it.
const NATIVE_OPTIONS: [&str; 7] =
    ["host", "port", "dbname", "user", "password", "options", "statement-cache-capacity"];

/// A PostgreSQL URL whose options have been checked.
pub struct PostgresUrl {
    base: String,
    options: Vec<(&'static str, String)>,
    application_name: String,
    hostaddr: Option<String>,
    max_connections: Option<NonZeroU16>,
    tls: TlsSettings,
}

/// An option of the URL, or else its variable.
fn setting(url: &mut BrokerUrl, option: &'static str, variable: &str) -> Result<Option<String>> {
    let value = url.take(option)?.or_else(|| std::env::var(variable).ok());
    Ok(value.filter(|value: &String| !value.is_empty()))
}

impl PostgresUrl {
    /// Takes the options of PostgreSQL, and fails if any other is left.
    pub fn take(url: &mut BrokerUrl) -> Result<Self> {
        let mut options = Vec::new();
        for name in NATIVE_OPTIONS {
            options.extend(url.take(name)?.map(|value| (name, value)));
        }
        let application_name = setting(url, "application_name", "PGAPPNAME")?;
        let this = Self {
            base: url.without_options()?,
            options,
            application_name: application_name.unwrap_or_else(|| "ferrybus".to_owned()),
            hostaddr: setting(url, "hostaddr", "PGHOSTADDR")?,
            max_connections: url.take("max_connections")?,
            tls: TlsSettings::take(url)?,
        };
        url.finish().map(|()| this)
    }

    fn with(&self, more: &[(&str, &str)]) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(&self.options).extend_pairs(more);
        format!("{}?{}", self.base, query.finish())
    }

    /// Connects once, so that a mistake shows at once. The URL's `max_connections` comes before
    /// that of `options`.
    pub async fn open<DB: Database>(self, mut options: PoolOptions<DB>) -> Result<Connections<DB>> {
        let mut direct = vec![("application_name", &*self.application_name)];
        direct.extend(self.hostaddr.as_deref().map(|address| ("hostaddr", address)));
        direct.push(("sslmode", self.tls.mode_name()));
        let mut url = self.with(&direct);
        let server: PgConnectOptions = url.parse().map_err(bad_url)?;
        let (host, port) = (server.get_host().to_owned(), server.get_port());
        if server.get_socket().is_some() || host.starts_with('/') {
            // libpq uses no TLS on a Unix socket, whatever the mode.
            url += "&sslmode=disable";
        } else if self.tls.needs_tunnel() {
            let tunnel = Tunnel::start(&host, self.hostaddr.as_deref(), port, &self.tls).await?;
            url = self.through(&tunnel, server);
            // The pool owns this hook, so the tunnel lasts exactly as long.
            options = options.after_connect(move |_, _| {
                let _owned = &tunnel;
                Box::pin(async { Ok(()) })
            });
        }
        if let Some(size) = self.max_connections {
            options = options.max_connections(size.get().into());
        }
        let native: <DB::Connection as Connection>::Options = url.parse().map_err(bad_url)?;
        let pool = options.connect_lazy_with(native.disable_statement_logging());
        Connections::open(pool).await.map_err(|error| {
            let is_refusal = code_of(&error).as_deref() == Some(REFUSED);
            let error = error.context(format_args!("cannot connect to {host}:{port}"));
            if is_refusal { error.with_kind(ErrorKind::Denied) } else { error }
        })
    }

    fn through(&self, tunnel: &Tunnel, server: PgConnectOptions) -> String {
        let (port, name) = (tunnel.port().to_string(), tunnel.sign(&self.application_name));
        let mut local = vec![
            ("hostaddr", "127.0.0.1"),
            ("port", &*port),
            ("sslmode", "disable"),
            ("application_name", &*name),
        ];
        // `.pgpass` has the password under the server's own port, and sqlx shows it only in a URL.
        let shown = server.username("user").host("host").to_url_lossy();
        let password = shown.password().map(|text| percent_decode_str(text).decode_utf8_lossy());
        local.extend(password.as_deref().map(|password| ("password", password)));
        self.with(&local)
    }
}
