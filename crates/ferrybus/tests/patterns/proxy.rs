//! A TCP proxy in front of PostgreSQL, as a load balancer or a DNS name is.

use std::sync::{Arc, Mutex};

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Default)]
struct Routes {
    /// With none, a new connection is closed at once.
    upstream: Option<String>,
    links: JoinSet<std::io::Result<(u64, u64)>>,
}

pub struct Proxy {
    /// The URL that it was made for, but leading through it.
    pub url: String,
    routes: Arc<Mutex<Routes>>,
    _accepting: AbortOnDropHandle<()>,
}

fn address_of(url: &str) -> String {
    url.split(['@', '/']).nth(3).expect("an address").to_owned()
}

impl Proxy {
    pub async fn new(url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let own = listener.local_addr().expect("an address").to_string();
        let routes =
            Arc::new(Mutex::new(Routes { upstream: Some(address_of(url)), ..Routes::default() }));
        let shared = routes.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut routes = shared.lock().expect("a lock");
                let Some(upstream) = routes.upstream.clone() else { continue };
                routes.links.spawn(async move {
                    let mut server = TcpStream::connect(upstream).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        });
        Self {
            url: url.replace(&address_of(url), &own),
            routes,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    /// Sends new connections to this URL's server, or refuses them.
    pub fn lead_to(&self, url: Option<&str>) {
        self.routes.lock().expect("a lock").upstream = url.map(address_of);
    }

    /// Closes the connections that are open.
    pub async fn cut(&self) {
        let mut links = std::mem::take(&mut self.routes.lock().expect("a lock").links);
        links.shutdown().await;
    }
}
