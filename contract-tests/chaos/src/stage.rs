//! The servers of a run: a broker behind Toxiproxy, or a cluster.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use ferrybus::adapter::BrokerUrl;
use ferrybus_test_servers::TestBroker;

/// Runs `scripts/brokers`.
pub fn brokers(words: &[&str]) -> Result<()> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/brokers");
    let output = Command::new(script).args(words).stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "scripts/brokers {}: {said}", words.join(" "));
    Ok(())
}

fn toxiproxy(line: &str) -> Result<()> {
    brokers(&Vec::from_iter(["control", "toxiproxy"].into_iter().chain(line.split(' '))))
}

pub struct Stage {
    pub name: String,
    pub server: String,
    /// For the checker, which no fault is meant for.
    pub direct_url: String,
    pub url: String,
    /// The broker, or the nodes of its cluster.
    pub nodes: Vec<TestBroker>,
    proxy: Option<TestBroker>,
    _folder: Option<tempfile::TempDir>,
}

impl Stage {
    pub fn sqlite() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let url = format!("sqlite://{}/bus.db", folder.path().display());
        let (name, server) = ("sqlite".into(), "SQLite (bundled)".into());
        Ok(Self {
            name,
            server,
            direct_url: url.clone(),
            url,
            nodes: Vec::new(),
            proxy: None,
            _folder: Some(folder),
        })
    }

    /// A broker that someone else runs. Only one on 127.0.0.1 gets a proxy.
    pub fn at(url: &str) -> Result<Self> {
        let name = format!("{}-url", BrokerUrl::parse(url)?.scheme());
        let broker = TestBroker::running(&name, url);
        if broker.proxy().is_ok() {
            return Self::behind_proxy(broker);
        }
        let (server, direct_url, url) = (broker.server, broker.url.clone(), broker.url);
        Ok(Self { name, server, direct_url, url, nodes: Vec::new(), proxy: None, _folder: None })
    }

    pub fn has_proxy(&self) -> bool {
        self.proxy.is_some()
    }

    pub fn behind_proxy(broker: TestBroker) -> Result<Self> {
        let (name, proxy) = (broker.name.clone(), TestBroker::native("toxiproxy")?);
        let (listen, upstream, url) = broker.proxy()?;
        // A run that was killed may have left one.
        drop(toxiproxy(&format!("delete {name}")));
        toxiproxy(&format!("create --listen {listen} --upstream {upstream} {name}"))?;
        let (server, direct_url) = (broker.server.clone(), broker.url.clone());
        Ok(Self {
            name,
            server,
            direct_url,
            url,
            nodes: vec![broker],
            proxy: Some(proxy),
            _folder: None,
        })
    }

    /// Each broker has a proxy of its own, so that runs on several can overlap.
    pub fn control_proxy(&self, command: &str) -> Result<()> {
        toxiproxy(&format!("{command} {}", self.name))
    }

    pub fn cluster(name: &str) -> Result<Self> {
        let nodes = std::thread::scope(|scope| {
            let starting = [1, 2, 3]
                .map(|node| scope.spawn(move || TestBroker::native(&format!("{name}-{node}"))));
            starting
                .into_iter()
                .map(|node| node.join().expect("no panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        if name == "rabbitmq" {
            brokers(&["control", "rabbitmq-1", "await_online_nodes", "3", "--timeout", "30"])?;
        }
        let host =
            |node: &TestBroker| node.url.rsplit(['@', '/']).next().unwrap_or_default().to_owned();
        let url = format!("{},{},{}", nodes[0].url, host(&nodes[1]), host(&nodes[2]));
        let (name, server) = (name.into(), format!("{}, three nodes", nodes[0].server));
        Ok(Self { name, server, direct_url: url.clone(), url, nodes, proxy: None, _folder: None })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if self.proxy.is_some() {
            drop(self.control_proxy("delete"));
        }
    }
}
