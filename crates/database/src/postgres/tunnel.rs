//! TLS to PostgreSQL with a private CA or a client certificate.
//!
//! sqlx takes neither a TLS configuration nor a socket, and always trusts the public CAs. So it
//! connects to a port on loopback, and this tunnel does the TLS. The tunnel serves only a client
//! that knows its secret, since other users of the machine must not borrow the client certificate.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::errors::bad_url;
use ferrybus_core::{Error, ErrorKind, Result};
use rustls::pki_types::ServerName;
use subtle::ConstantTimeEq;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::tls::{TlsSettings, is_certificate_error};

/// The code of the tunnel and of PgBouncer for any refusal. At first that is a mistake to fix. Later
/// it is temporary, since a certificate may be in the middle of a rotation.
pub(super) const REFUSED: &str = "08P01";

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// PostgreSQL's own limit on a startup message.
const MOST_STARTUP_BYTES: u32 = 10_000;
const NAME_FIELD: &[u8] = b"\0application_name\0";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BUFFER_BYTES: usize = 64 << 10;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// Dropping it closes the port and every connection through it.
pub(super) struct Tunnel {
    port: u16,
    route: Arc<Route>,
    _task: JoinSet<()>,
}

struct Route {
    address: (String, u16),
    name: ServerName<'static>,
    tls: TlsSettings,
    secret: String,
}

impl Tunnel {
    pub async fn start(
        host: &str,
        hostaddr: Option<&str>,
        port: u16,
        tls: &TlsSettings,
    ) -> Result<Self> {
        let mut secret = [0; 16];
        let random = tls.client_config()?.crypto_provider().secure_random;
        random.fill(&mut secret).map_err(|_| Error::new(ErrorKind::Other, "no random numbers"))?;
        let host = host.trim_matches(['[', ']']);
        let route = Arc::new(Route {
            address: (hostaddr.unwrap_or(host).to_owned(), port),
            name: host.to_owned().try_into().map_err(bad_url)?,
            tls: tls.clone(),
            secret: format!("{:032x}", u128::from_ne_bytes(secret)),
        });
        let no_port = |cause: io::Error| {
            let text = format!("TLS to PostgreSQL needs a port on 127.0.0.1: {cause}");
            Error::new(ErrorKind::Unavailable, text).with_source(cause)
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.map_err(no_port)?;
        let (port, mut task) = (listener.local_addr().map_err(no_port)?.port(), JoinSet::new());
        task.spawn(accept(listener, route.clone()));
        Ok(Self { port, route, _task: task })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The `application_name` that a client must send. The server gets it without the secret.
    pub fn sign(&self, application_name: &str) -> String {
        format!("{}{application_name}", self.route.secret)
    }
}

async fn accept(listener: TcpListener, route: Arc<Route>) {
    let mut links = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(links.spawn(serve(client, route.clone()))),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection for PostgreSQL");
                sleep(ACCEPT_PAUSE).await;
            }
        }
        // sqlx has seen each link's failure as a broken connection.
        while links.try_join_next().is_some() {}
    }
}

async fn serve(mut client: TcpStream, route: Arc<Route>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let startup = timeout(HANDSHAKE_TIMEOUT, read_startup(&mut client, &route.secret)).await??;
    let opening = async {
        let mut server = route.connect().await?;
        server.write_all(&startup).await?;
        server.flush().await?;
        // In TLS 1.3, the refusal of a client certificate comes after the handshake.
        let first = server.read_u8().await?;
        io::Result::Ok((server, first))
    };
    match timeout(HANDSHAKE_TIMEOUT, opening).await? {
        Ok((mut server, first)) => {
            client.write_u8(first).await?;
            let (mut from_client, mut to_client) = client.split();
            let (mut from_server, mut to_server) = tokio::io::split(&mut server);
            // A silent server must not keep the link once the client has gone.
            tokio::select! {
                sent = forward(&mut from_client, &mut to_server) => sent,
                received = forward(&mut from_server, &mut to_client) => received,
            }
        }
        Err(error) => client.write_all(&error_response(&error)).await,
    }
}

async fn forward(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(BUFFER_BYTES, from), &mut to)
        .await?;
    to.shutdown().await
}

/// Returns the client's startup message, with the secret taken out.
async fn read_startup(client: &mut TcpStream, secret: &str) -> io::Result<Vec<u8>> {
    let length = client.read_u32().await?.min(MOST_STARTUP_BYTES);
    let mut body = vec![0; length.saturating_sub(4) as usize];
    client.read_exact(&mut body).await?;
    let name = body.windows(NAME_FIELD.len()).position(|window| window == NAME_FIELD);
    let place = name.map(|at| at + NAME_FIELD.len()).map(|start| start..start + secret.len());
    let is_signed = |place: &std::ops::Range<usize>| {
        body.get(place.clone()).is_some_and(|given| given.ct_eq(secret.as_bytes()).into())
    };
    body.drain(place.filter(is_signed).ok_or(io::ErrorKind::PermissionDenied)?);
    Ok([&(body.len() as u32 + 4).to_be_bytes()[..], &body].concat())
}

impl Route {
    /// The files are read for each connection, so a rotation needs no restart.
    async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        let config = self.tls.client_config().map_err(io::Error::other)?;
        let mut server = TcpStream::connect(&self.address).await?;
        server.set_nodelay(true)?;
        server.write_all(&SSL_REQUEST).await?;
        match server.read_u8().await? {
            b'S' => {
                let connector = TlsConnector::from(Arc::new(config));
                Ok(Box::new(connector.connect(self.name.clone(), server).await?))
            }
            b'N' if self.tls.allows_plain_text() => Ok(Box::new(server)),
            b'N' => Err(io::Error::new(io::ErrorKind::Unsupported, "the server has no TLS")),
            _ => Err(io::Error::other("the server gave no answer to a request for TLS")),
        }
    }
}

/// Reports a failure as PostgreSQL would, so that sqlx passes its text and its kind on.
fn error_response(error: &io::Error) -> Vec<u8> {
    let is_refusal = is_certificate_error(error) || error.kind() == io::ErrorKind::Unsupported;
    let code = if is_refusal { REFUSED } else { "08001" };
    let fields = format!("SFATAL\0VFATAL\0C{code}\0M{error}\0\0");
    [&b"E"[..], &(fields.len() as u32 + 4).to_be_bytes(), fields.as_bytes()].concat()
}
