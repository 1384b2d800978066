//! Brokers in containers. `FERRYBUS_NAME_IMAGE` replaces an image.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail};
use testcontainers::bollard::models::{HostConfig, NetworkCreateRequest, PortBinding};
use testcontainers::core::client::docker_client_instance;
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, ContainerRequest, GenericImage, ImageExt};

use super::interrupt::{self, LABEL, RUN};
use super::{Control, TestBroker, block_on, engine, free_ports, setting};

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Recipe {
    image: &'static str,
    url: String,
    /// On the host, and in the container.
    ports: Vec<(u16, u16)>,
    /// `NAME=VALUE`, with white space between them.
    environment: String,
    command: &'static str,
    files: &'static [(&'static str, &'static str)],
    /// What its log says each time that it is ready.
    ready: &'static str,
    database: Option<Database>,
}

/// A database that must be ready before the broker starts. It gets the broker's environment.
struct Database {
    image: &'static str,
    ready: &'static str,
}

fn recipe(name: &str, [port, proxy, upstream]: [u16; 3]) -> Result<Recipe> {
    Ok(match name {
        "kafka" => Recipe {
            image: "apache/kafka:4.4.0",
            url: format!("kafka://127.0.0.1:{port}"),
            ports: vec![(port, 9092), (upstream, 9094)],
            environment: format!(
                "KAFKA_NODE_ID=1 KAFKA_PROCESS_ROLES=broker,controller
                 KAFKA_CONTROLLER_QUORUM_VOTERS=1@localhost:9093 KAFKA_CONTROLLER_LISTENER_NAMES=CONTROLLER
                 KAFKA_LISTENERS=HOST://:9092,CONTROLLER://:9093,PROXIED://:9094,INNER://:9095
                 KAFKA_ADVERTISED_LISTENERS=HOST://127.0.0.1:{port},PROXIED://127.0.0.1:{proxy},INNER://localhost:9095
                 KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=HOST:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT,INNER:PLAINTEXT
                 KAFKA_INTER_BROKER_LISTENER_NAME=INNER KAFKA_AUTO_CREATE_TOPICS_ENABLE=false
                 KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR=1 KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS=4
                 KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR=1 KAFKA_TRANSACTION_STATE_LOG_MIN_ISR=1
                 KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS=1 KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS=0
                 KAFKA_LOG_INDEX_SIZE_MAX_BYTES=262144"
            ),
            ready: "Kafka Server started",
            ..Recipe::default()
        },
        "rabbitmq" => Recipe {
            image: "rabbitmq:4.2.5",
            url: format!("amqp://guest:guest@127.0.0.1:{port}"),
            ports: vec![(port, 5672)],
            files: &[
                ("/etc/rabbitmq/users.json", include_str!("../../../scripts/brokers.d/rabbitmq-users.json")),
                (
                    "/etc/rabbitmq/conf.d/90-ferrybus.conf",
                    "definitions.import_backend = local_filesystem\ndefinitions.local.path = /etc/rabbitmq/users.json\n",
                ),
            ],
            ready: "Server startup complete",
            ..Recipe::default()
        },
        "postgres" => Recipe {
            image: "postgres:18.6",
            url: format!("postgres://postgres:postgres@127.0.0.1:{port}/postgres"),
            ports: vec![(port, 5432)],
            // A debug build hashes so slowly that, at the usual 4,096 rounds, many logins at once time out.
            environment: "POSTGRES_PASSWORD=postgres POSTGRES_INITDB_ARGS=--set=scram_iterations=64".to_owned(),
            command: "postgres -c max_connections=300",
            // The server that first sets the database up listens on no address.
            ready: "listening on IPv4",
            ..Recipe::default()
        },
        "sqs" | "kinesis" => Recipe {
            image: "ministackorg/ministack:1.5.33",
            url: format!("{name}://us-east-1?endpoint=http://127.0.0.1:{port}"),
            ports: vec![(port, 4566)],
            environment: "SFTP_ENABLED=0 IOT_MTLS_ENABLED=0".to_owned(),
            ..Recipe::default()
        },
        "pubsub" => Recipe {
            // Google deletes each tag a year after it was published.
            image: "gcr.io/google.com/cloudsdktool/google-cloud-cli:583.0.0-emulators",
            url: format!("pubsub://ferrybus-test?endpoint=http://127.0.0.1:{port}"),
            ports: vec![(port, 8085)],
            command: "gcloud beta emulators pubsub start --host-port=0.0.0.0:8085",
            ready: "Server started",
            ..Recipe::default()
        },
        "amqp1" => Recipe {
            image: "apache/activemq-artemis:2.40.0",
            url: format!("amqp1://artemis:artemis@127.0.0.1:{port}"),
            ports: vec![(port, 5672)],
            environment: "JAVA_ARGS_APPEND=-Dbroker.properties=/tmp/ferrybus.properties".to_owned(),
            // By default it blocks publishers once the engine's disk is 90% full.
            files: &[(
                "/tmp/ferrybus.properties",
                "maxDiskUsage=-1\n\
                 acceptorConfigurations.amqp.params.amqpIdleTimeout=20000\n\
                 acceptorConfigurations.amqp.params.directDeliver=false\n",
            )],
            ready: "AMQ221007",
            ..Recipe::default()
        },
        "nats" => Recipe {
            image: "nats:2.15.3",
            url: format!("nats://nats:nats@127.0.0.1:{port}"),
            ports: vec![(port, 4222)],
            command: "--jetstream --store_dir /data --user nats --pass nats",
            ready: "Server is ready",
            ..Recipe::default()
        },
        "servicebus" => Recipe {
            image: "mcr.microsoft.com/azure-messaging/servicebus-emulator:latest",
            url: format!(
                "servicebus://Endpoint=sb://127.0.0.1:{port};SharedAccessKeyName=RootManageSharedAccessKey;\
                 SharedAccessKey=SAS_KEY_VALUE;UseDevelopmentEmulator=true?management=http://127.0.0.1:{upstream}"
            ),
            ports: vec![(port, 5672), (upstream, 5300)],
            environment: format!(
                "ACCEPT_EULA={} MSSQL_SA_PASSWORD=Ferrybus-test-1 SQL_SERVER=ferrybus-{port}-database",
                setting("accept_eula").context(
                    "set FERRYBUS_ACCEPT_EULA=Y if you accept the licences of Microsoft's emulator and SQL Server"
                )?
            ),
            ready: "Emulator Service is Successfully Up",
            database: Some(Database {
                image: "mcr.microsoft.com/mssql/server:2022-latest",
                ready: "SQL Server is now ready for client connections",
            }),
            ..Recipe::default()
        },
        _ => bail!("there is no image for `{name}`"),
    })
}

/// A network for a broker and its database. `testcontainers` cannot label one that it creates.
struct Network(String);

impl Network {
    fn create(name: String) -> Result<Self> {
        let labels = Some(HashMap::from([(LABEL.to_owned(), RUN.clone())]));
        let request = NetworkCreateRequest { name: name.clone(), labels, ..Default::default() };
        block_on(async { Ok(docker_client_instance().await?.create_network(request).await?) })
            .with_context(|| format!("creating the network {name}"))?;
        Ok(Self(name))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let remove = async { Ok(docker_client_instance().await?.remove_network(&self.0).await?) };
        if let Err(error) = block_on(remove) {
            eprintln!("the network {} could not be removed: {error:#}", self.0);
        }
    }
}

/// A container, with the way to tell that it is ready.
struct Server {
    container: Container<GenericImage>,
    ready: &'static str,
    /// A broker must also accept a connection to this URL.
    url: Option<String>,
}

impl Server {
    fn start(
        mut request: ContainerRequest<GenericImage>,
        ready: &'static str,
        url: Option<String>,
    ) -> Result<Self> {
        let image = request.descriptor();
        let inspect = async { Ok(docker_client_instance().await?.inspect_image(&image).await?) };
        if block_on(inspect).is_err() {
            eprintln!("pulling {image}");
            request = request.pull_image().context(image.clone())?;
        }
        let container = interrupt::guard(|| request.start().context(image.clone()))?;
        let server = Self { container, ready, url };
        server.wait(0).context(image)?;
        Ok(server)
    }

    fn log(&self) -> Result<String> {
        let log = [self.container.stdout_to_vec()?, self.container.stderr_to_vec()?].concat();
        Ok(String::from_utf8_lossy(&log).into_owned())
    }

    fn connect(&self, deadline: Instant) -> Result<()> {
        let Some(url) = &self.url else { return Ok(()) };
        // The last attempt needs time to fail with an error of its own.
        let limit = deadline.saturating_duration_since(Instant::now()) + PATIENCE / 4;
        block_on(async {
            tokio::time::timeout(limit, ferrybus::connect(url)).await.context("it timed out")??;
            Ok(())
        })
    }

    /// `before` is how often the log had said that it is ready.
    fn wait(&self, before: usize) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            // This is asked first, so that the log of a container that has exited is complete.
            let is_running = self.container.is_running()?;
            let log = self.log()?;
            let obstacle = if log.matches(self.ready).count() > before {
                match self.connect(deadline) {
                    Ok(()) => return Ok(()),
                    Err(error) => error.context("the last attempt to connect failed"),
                }
            } else {
                anyhow!("its log has not said {:?}", self.ready)
            };
            if !is_running || Instant::now() >= deadline {
                bail!(not_ready(is_running, &obstacle, &log));
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        interrupt::yield_to_watchdog();
    }
}

fn not_ready(is_running: bool, obstacle: &anyhow::Error, log: &str) -> String {
    let state =
        if is_running { format!("is not ready after {PATIENCE:?}") } else { "exited".to_owned() };
    let tail = &log[log.floor_char_boundary(log.len().saturating_sub(3000))..];
    format!("the container {state}, and {obstacle:#}\nThe end of its log:\n{tail}")
}

/// The fields are dropped in this order, and a network can be removed only when it is empty.
struct Running {
    broker: Server,
    _database: Option<Server>,
    _network: Option<Network>,
}

impl Control for Running {
    fn kill(&self) -> Result<()> {
        Ok(self.broker.container.stop_with_timeout(Some(0))?)
    }

    fn restart(&self) -> Result<()> {
        let before = self.broker.log()?.matches(self.broker.ready).count();
        self.broker.container.start()?;
        self.broker.wait(before)
    }
}

fn request_for(image: &str, environment: &str) -> Result<ContainerRequest<GenericImage>> {
    let (repository, tag) = image.rsplit_once(':').context("an image is written NAME:TAG")?;
    let variables = environment.split_whitespace().filter_map(|pair| pair.split_once('='));
    let request = GenericImage::new(repository, tag).with_label(LABEL, &*RUN);
    Ok(variables.fold(request, |request, (variable, value)| request.with_env_var(variable, value)))
}

pub(super) fn start(name: &str) -> Result<TestBroker> {
    engine::require()?;
    // The ports are chosen here, so that a restart keeps them and Kafka can advertise them.
    let chosen = free_ports()?;
    let Recipe { image, url, ports, environment, command, files, ready, database } =
        recipe(name, chosen)?;
    let image = setting(&format!("{name}_image")).unwrap_or_else(|| image.to_owned());
    let mut request = request_for(&image, &environment)?.with_cmd(command.split_whitespace());
    let (mut _network, mut _database) = (None, None);
    if let Some(Database { image, ready }) = database {
        eprintln!("{name}: starting its database in a container, from {image}");
        let network = &_network.insert(Network::create(format!("ferrybus-{}", chosen[0]))?).0;
        let unpublished = |host: &mut HostConfig| host.publish_all_ports = Some(false);
        let beside = request_for(image, &environment)?.with_host_config_modifier(unpublished);
        let beside = beside.with_container_name(format!("{network}-database"));
        _database = Some(Server::start(beside.with_network(network), ready, None)?);
        request = request.with_network(network);
    }
    for (path, text) in files {
        request = request.with_copy_to(*path, text.as_bytes().to_vec());
    }
    let mut bindings = HashMap::new();
    for (outside, inside) in ports {
        request = request.with_mapped_port(outside, inside.into());
        let binding =
            PortBinding { host_ip: Some("127.0.0.1".into()), host_port: Some(outside.to_string()) };
        bindings.insert(format!("{inside}/tcp"), Some(vec![binding]));
    }
    let loopback_only = move |host: &mut HostConfig| {
        (host.port_bindings, host.publish_all_ports) = (Some(bindings.clone()), Some(false));
    };
    eprintln!("{name}: starting a container, from {image}");
    let request = request.with_host_config_modifier(loopback_only);
    let broker = Server::start(request, ready, Some(url.clone()))?;
    let is_emulator = matches!(name, "sqs" | "kinesis" | "pubsub" | "servicebus");
    Ok(TestBroker {
        name: name.to_owned(),
        server: image + if is_emulator { " (emulator)" } else { "" },
        launcher: "testcontainers",
        detour: (name == "kafka").then_some([chosen[1], chosen[2]]),
        control: Some(Box::new(Running { broker, _database, _network })),
        url,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_shows_the_connection_error_and_the_end_of_the_log() {
        let obstacle = anyhow!("connection refused").context("the last attempt to connect failed");
        let said = not_ready(true, &obstacle, &format!("first{}last!", "é".repeat(2000)));
        assert!(said.contains("after 120s") && said.contains("connection refused"), "{said}");
        assert!(said.ends_with("last!") && !said.contains("first"), "{said}");
    }

    #[test]
    fn an_exit_is_not_reported_as_a_timeout() {
        let said = not_ready(false, &anyhow!("its log is empty"), "");
        assert!(said.starts_with("the container exited"), "{said}");
    }

    #[test]
    fn a_container_is_labelled() -> Result<()> {
        let request = request_for("localhost:5000/kafka:4", "")?;
        assert_eq!(request.descriptor(), "localhost:5000/kafka:4");
        assert!(request.labels().contains_key("ferrybus.test"));
        Ok(())
    }
}
