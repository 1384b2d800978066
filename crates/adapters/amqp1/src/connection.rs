//! The one connection to the broker, which is opened again when it is next needed.

use std::sync::Arc;
use std::time::Duration;

use fe2o3_amqp::link::receiver::CreditMode;
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::definitions::{Fields, ReceiverSettleMode, SenderSettleMode};
use fe2o3_amqp::types::messaging::Source;
use fe2o3_amqp::{Receiver, Sender};
use ferrybus_adapter_kit::{TlsClient, is_certificate_error};
use ferrybus_core::{Error, ErrorKind, Result};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;

use crate::errors::{Cause, broken, in_time};
use crate::servicebus::{Credentials, Tokens};
use crate::transport::{Transport, sender_on, to_the_end, unique_name};

/// Each link has a session of its own, and Service Bus allows this many.
const MOST_SESSIONS: u16 = 4999;

pub(crate) enum Login {
    Sasl(SaslProfile),
    /// Service Bus takes a token for each entity, after an anonymous login.
    Tokens(Credentials),
}

pub(crate) struct Peer {
    pub host: String,
    port: u16,
    tls: Option<TlsClient>,
    login: Login,
    /// After this much silence, the connection counts as lost.
    silence: Duration,
    current: Mutex<Option<Arc<Connection>>>,
}

/// A transport, and the tokens that are renewed for as long as it is in use.
pub(crate) struct Connection {
    pub transport: Arc<Transport>,
    tokens: Option<Arc<Tokens>>,
}

/// A link, and what must live as long as it does.
pub(crate) struct Attached<L> {
    pub link: L,
    pub session: SessionHandle<()>,
    pub connection: Arc<Connection>,
}

impl Peer {
    pub fn new(
        host: String,
        port: u16,
        tls: Option<TlsClient>,
        login: Login,
        silence: Duration,
    ) -> Arc<Self> {
        Arc::new(Self { host, port, tls, login, silence, current: Mutex::default() })
    }

    pub fn is_service_bus(&self) -> bool {
        matches!(self.login, Login::Tokens(_))
    }

    pub async fn connection(&self) -> Result<Arc<Connection>> {
        let finding = async {
            let mut current = self.current.lock().await;
            if let Some(connection) = &*current
                && !connection.transport.handle.lock().await.is_closed()
            {
                return Ok(connection.clone());
            }
            Ok(current.insert(self.open().await?).clone())
        };
        let Self { host, port, .. } = self;
        in_time(finding)
            .await
            .map_err(|error| error.context(format_args!("cannot reach {host}:{port}")))
    }

    async fn open(&self) -> Result<Arc<Connection>> {
        match &self.tls {
            Some(tls) => tls.connect(|config| self.open_with(Some(config.into()))).await,
            None => self.open_with(None).await,
        }
    }

    async fn open_with(&self, tls: Option<TlsConnector>) -> Result<Arc<Connection>> {
        let tcp = TcpStream::connect((&*self.host, self.port)).await.map_err(broken)?;
        tcp.set_nodelay(true).map_err(broken)?;
        let stream = match tls {
            None => Either::Left(tcp),
            Some(tls) => {
                let name = ServerName::try_from(self.host.clone()).map_err(broken)?;
                Either::Right(tls.connect(name, tcp).await.map_err(|cause| {
                    let kind = if is_certificate_error(&cause) {
                        ErrorKind::Denied
                    } else {
                        ErrorKind::Unavailable
                    };
                    Error::new(kind, format!("TLS: {cause}")).with_source(cause)
                })?)
            }
        };
        let (profile, credentials) = match &self.login {
            Login::Sasl(profile) => (profile.clone(), None),
            Login::Tokens(credentials) => (SaslProfile::Anonymous, Some(credentials.clone())),
        };
        let opening = fe2o3_amqp::Connection::builder()
            .container_id(unique_name())
            .hostname(&*self.host)
            .channel_max(MOST_SESSIONS)
            .idle_time_out(self.silence.as_millis() as u32)
            .sasl_profile(profile)
            .open_with_stream(stream);
        let handle = Mutex::new(opening.await.map_err(Cause::into_error)?);
        let transport = Arc::new(Transport { handle, is_service_bus: self.is_service_bus() });
        let tokens = match credentials {
            Some(credentials) => Some(Tokens::begin(transport.clone(), credentials).await?),
            None => None,
        };
        Ok(Arc::new(Connection { transport, tokens }))
    }

    pub async fn ping(&self) -> Result<()> {
        let connection = self.connection().await?;
        in_time(connection.transport.session()).await.map(drop)
    }

    pub async fn close(&self) {
        let closing = async {
            let Some(connection) = self.current.lock().await.take() else { return Ok(()) };
            connection.transport.handle.lock().await.close().await.map_err(broken)
        };
        if let Err(error) = in_time(closing).await {
            tracing::debug!(%error, "the connection did not close cleanly");
        }
    }

    /// A connection that may use this address.
    pub async fn connection_to(&self, address: &str) -> Result<Arc<Connection>> {
        let connection = self.connection().await?;
        if let Some(tokens) = &connection.tokens {
            tokens.authorize(address).await?;
        }
        Ok(connection)
    }

    pub async fn sender(&self, address: &str) -> Result<Attached<Sender>> {
        let (connection, target) = (self.connection_to(address).await?, address.to_owned());
        let attaching = async move {
            let mut session = connection.transport.session().await?;
            let link = sender_on(&mut session, &target).await?;
            Ok(Attached { link, session, connection })
        };
        to_the_end(attaching)
            .await
            .map_err(|error| error.context(format_args!("cannot send to `{address}`")))
    }

    /// A receiver with no credit, whose messages stay in the broker until they are accepted.
    pub async fn receiver(&self, source: Source, properties: Fields) -> Result<Attached<Receiver>> {
        let address = source.address.clone().unwrap_or_default();
        let connection = self.connection_to(&address).await?;
        // Microsoft's clients ask for this one.
        let mode = if self.is_service_bus() {
            ReceiverSettleMode::Second
        } else {
            ReceiverSettleMode::First
        };
        let attaching = async move {
            let mut session = connection.transport.session().await?;
            let builder = Receiver::builder()
                .name(unique_name())
                .source(source)
                .properties(properties)
                .sender_settle_mode(SenderSettleMode::Unsettled)
                .receiver_settle_mode(mode)
                .credit_mode(CreditMode::Manual)
                // The answer to a session filter names the session.
                .verify_incoming_source(false);
            let link = builder.attach(&mut session).await.map_err(Cause::into_error)?;
            Ok(Attached { link, session, connection })
        };
        to_the_end(attaching)
            .await
            .map_err(|error| error.context(format_args!("cannot receive from `{address}`")))
    }
}
