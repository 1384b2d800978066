//! Finds a container engine on this machine.

use std::os::unix::process::CommandExt as _;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use testcontainers::bollard::{API_DEFAULT_VERSION, Docker};
use testcontainers::core::client::docker_client_instance;
use url::{Host, Url};

use super::{block_on, setting};

const DEFAULT: &str = "unix:///var/run/docker.sock";
const PATIENCE: Duration = Duration::from_secs(10);

/// Each is a variable that names a folder, and a socket in that folder.
const USUAL_SOCKETS: &[(&str, &str)] = &[
    // These are rootless Docker's and Docker Desktop's.
    ("XDG_RUNTIME_DIR", "docker.sock"),
    ("XDG_RUNTIME_DIR", ".docker/run/docker.sock"),
    ("HOME", ".docker/run/docker.sock"),
    ("HOME", ".docker/desktop/docker.sock"),
    ("COLIMA_HOME", "default/docker.sock"),
    ("HOME", ".colima/default/docker.sock"),
    ("HOME", ".config/colima/default/docker.sock"),
    ("XDG_RUNTIME_DIR", "podman/podman.sock"),
    ("TMPDIR", "podman/podman-machine-default-api.sock"),
    ("HOME", ".local/share/containers/podman/machine/podman.sock"),
];
const ROOTFUL_PODMAN: &str = "unix:///run/podman/podman.sock";

/// Returns why there is no engine, if there is none. The first call may restart the program.
pub(super) fn require() -> Result<()> {
    static ENGINE: LazyLock<Result<String>> = LazyLock::new(|| {
        let engine = find();
        match &engine {
            Ok(address) => eprintln!("using the container engine at {address}"),
            // The caller reports the error, since it has nothing to fall back on.
            Err(_) if setting("launcher").is_some() => {}
            Err(reason) => eprintln!("using native servers, and no container engine: {reason:#}"),
        }
        engine
    });
    ENGINE.as_ref().map(drop).map_err(|reason| anyhow!("no container engine: {reason:#}"))
}

fn find() -> Result<String> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let address = choose(candidates(variable, current_context), ping)?;
    if address != std::env::var("DOCKER_HOST").as_deref().unwrap_or(DEFAULT) {
        // A process cannot safely change its own environment once it may have threads.
        let error = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env("DOCKER_HOST", &address)
            .exec();
        bail!("set DOCKER_HOST={address}, since the program could not restart with it: {error}");
    }
    Ok(address)
}

/// Returns the addresses to try, in order. `DOCKER_HOST` rules out all others.
fn candidates(
    variable: impl Fn(&str) -> Option<String>,
    context: impl FnOnce() -> Option<String>,
) -> Vec<String> {
    if let Some(address) = variable("DOCKER_HOST") {
        return vec![address];
    }
    let usual = USUAL_SOCKETS.iter().filter_map(|(folder, socket)| {
        Some(format!("unix://{}/{socket}", variable(folder)?.trim_end_matches('/')))
    });
    let mut addresses = vec![DEFAULT.to_owned()];
    for address in context().into_iter().chain(usual).chain([ROOTFUL_PODMAN.to_owned()]) {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

/// Returns the address in the Docker CLI's current context. The CLI only reads its own files.
fn current_context() -> Option<String> {
    let arguments = ["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"];
    let output = Command::new("docker").args(arguments).stdin(Stdio::null()).output().ok()?;
    let address = String::from_utf8(output.stdout).ok()?.trim().to_owned();
    (output.status.success() && !address.is_empty()).then_some(address)
}

enum Ping {
    Answered,
    NoSocket,
}

/// Returns the first local address that answers, or else what was wrong with each.
fn choose(addresses: Vec<String>, ping: impl Fn(&str) -> Result<Ping>) -> Result<String> {
    let mut reasons = Vec::new();
    for (place, address) in addresses.iter().enumerate() {
        match check_local(address).and_then(|()| ping(address)) {
            Ok(Ping::Answered) => return Ok(address.clone()),
            Ok(Ping::NoSocket) if place == 0 => reasons.push(format!("{address} does not exist")),
            Ok(Ping::NoSocket) => {}
            Err(error) => reasons.push(format!("{address}: {error:#}")),
        }
    }
    if addresses.len() > 1 {
        reasons.push("no other usual socket of Docker, Podman or Colima exists".to_owned());
    }
    bail!(reasons.join("; "))
}

/// Decides from the address alone, so that a remote engine is never contacted.
fn check_local(address: &str) -> Result<()> {
    if address.starts_with("unix://") {
        return Ok(());
    }
    let url = Url::parse(address).ok().filter(Url::has_host);
    let url = url.context("an engine's address is written unix://PATH or tcp://HOST:PORT")?;
    // `Url` leaves the host of a `tcp://` address as text, even if it is an IP address.
    let is_loopback = match Host::parse(url.host_str().unwrap_or_default())? {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(ip) => ip.is_loopback(),
        Host::Ipv6(ip) => ip.is_loopback(),
    };
    ensure!(
        is_loopback,
        "a remote engine cannot be used, because the brokers' ports are published on its \
         loopback (run the tests on that host, or set FERRYBUS_NAME_URL)"
    );
    ensure!(
        matches!(url.scheme(), "tcp" | "http" | "https"),
        "testcontainers cannot use {}://, so give the engine's unix:// socket",
        url.scheme()
    );
    Ok(())
}

fn ping(address: &str) -> Result<Ping> {
    let socket = address.strip_prefix("unix://");
    if let Some(Ok(false)) = socket.map(|path| Path::new(path).try_exists()) {
        return Ok(Ping::NoSocket);
    }
    block_on(async {
        let client = if socket.is_some() {
            Docker::connect_with_unix(address, PATIENCE.as_secs(), API_DEFAULT_VERSION)?
        } else if std::env::var("DOCKER_HOST").as_deref() == Ok(address) {
            // This client also has the TLS settings of the environment.
            docker_client_instance().await?
        } else {
            Docker::connect_with_http(address, PATIENCE.as_secs(), API_DEFAULT_VERSION)?
        };
        let answer = tokio::time::timeout(PATIENCE, client.ping()).await;
        let answer = answer.with_context(|| format!("no answer in {PATIENCE:?}"))?;
        // The client wraps the cause, such as a denied permission, in errors that add nothing.
        answer.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))?;
        Ok(Ping::Answered)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(variables: &[(&str, &str)], context: Option<&str>) -> Vec<String> {
        let variable = |name: &str| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        };
        candidates(variable, || context.map(str::to_owned))
    }

    fn reason<T>(result: Result<T>) -> String {
        result.err().expect("it is refused").to_string()
    }

    #[test]
    fn docker_host_is_the_only_candidate_when_it_is_set() {
        let variables = [("DOCKER_HOST", "unix:///mine.sock"), ("HOME", "/home/ada")];
        assert_eq!(addresses(&variables, Some("unix:///context.sock")), ["unix:///mine.sock"]);
    }

    #[test]
    fn the_default_socket_comes_first_and_then_the_context() {
        let context = "unix:///context.sock";
        assert_eq!(addresses(&[], Some(context)), [DEFAULT, context, ROOTFUL_PODMAN]);
        assert_eq!(addresses(&[], Some(DEFAULT)), [DEFAULT, ROOTFUL_PODMAN]);
    }

    #[test]
    fn rootless_docker_podman_and_colima_are_found() -> Result<()> {
        let variables = [("HOME", "/home/ada/"), ("XDG_RUNTIME_DIR", "/run/user/1000")];
        for engine in [
            "unix:///run/user/1000/docker.sock",
            "unix:///run/user/1000/podman/podman.sock",
            "unix:///home/ada/.colima/default/docker.sock",
        ] {
            let ping = |address: &str| match address {
                DEFAULT => bail!("permission denied"),
                _ if address == engine => Ok(Ping::Answered),
                _ => Ok(Ping::NoSocket),
            };
            assert_eq!(choose(addresses(&variables, None), ping)?, engine);
        }
        Ok(())
    }

    #[test]
    fn with_no_engine_one_line_says_what_was_wrong() {
        let ping = |address: &str| match address {
            ROOTFUL_PODMAN => bail!("permission denied"),
            _ => Ok(Ping::NoSocket),
        };
        assert_eq!(
            reason(choose(addresses(&[("HOME", "/home/ada")], None), ping)),
            "unix:///var/run/docker.sock does not exist; \
             unix:///run/podman/podman.sock: permission denied; \
             no other usual socket of Docker, Podman or Colima exists"
        );
    }

    #[test]
    fn a_remote_engine_is_refused_without_being_contacted() {
        for address in [
            "tcp://build.example:2375",
            "tcp://192.0.2.1:2376",
            "tcp://[2001:db8::1]:2375",
            "tcp://127.0.0.1.example:2375",
            "https://localhost.example",
            "ssh://localhost@build.example",
        ] {
            let said = reason(choose(vec![address.to_owned()], |_| panic!("it was contacted")));
            assert!(said.starts_with(address) && said.contains("a remote engine"), "{said}");
        }
    }

    #[test]
    fn an_engine_on_loopback_is_local() -> Result<()> {
        ["unix:///a b.sock", "tcp://LOCALHOST:2375", "tcp://127.0.0.2:2375", "https://[::1]:2376"]
            .into_iter()
            .try_for_each(check_local)
    }

    #[test]
    fn an_address_that_testcontainers_cannot_use_says_what_to_write() {
        for address in ["ssh://ada@localhost", "/var/run/docker.sock", "localhost:2375"] {
            assert!(reason(check_local(address)).contains("unix://"), "{address}");
        }
    }
}
