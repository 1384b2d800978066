//! Brokers in containers. `FERRYBUS_NAME_IMAGE` replaces an image.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use testcontainers::bollard::models::{HostConfig, PortBinding};
use testcontainers::core::client::docker_client_instance;
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, ContainerRequest, GenericImage, ImageExt};

use super::{Control, TestBroker, free_ports, setting};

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
    /// The image of a database that it needs, which gets the same environment.
    database: Option<&'static str>,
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
            environment: "POSTGRES_PASSWORD=postgres".to_owned(),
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
            image: "google/cloud-sdk:583.0.0-emulators",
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
            files: &[(
                "/tmp/ferrybus.properties",
                "acceptorConfigurations.amqp.params.amqpIdleTimeout=20000\n\
                 acceptorConfigurations.amqp.params.directDeliver=false\n",
            )],
            ready: "AMQ221007",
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
            database: Some("mcr.microsoft.com/mssql/server:2022-latest"),
            ..Recipe::default()
        },
        _ => bail!("there is no image for `{name}`"),
    })
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

pub(super) fn has_engine() -> bool {
    block_on(async { Ok(docker_client_instance().await?.ping().await?) }).is_ok()
}

struct Running {
    container: Container<GenericImage>,
    url: String,
    ready: &'static str,
    _database: Option<Container<GenericImage>>,
}

impl Running {
    fn log(&self) -> Result<String> {
        let log = [self.container.stdout_to_vec()?, self.container.stderr_to_vec()?].concat();
        Ok(String::from_utf8_lossy(&log).into_owned())
    }

    /// `before` is how often the log had said that it is ready.
    fn wait(&self, before: usize) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let log = self.log()?;
            let connect = async { Ok(ferrybus::connect(&self.url).await?) };
            if log.matches(self.ready).count() > before && block_on(connect).is_ok() {
                return Ok(());
            }
            let tail = &log[log.floor_char_boundary(log.len().saturating_sub(3000))..];
            ensure!(
                Instant::now() < deadline && self.container.is_running()?,
                "it is not ready:\n{tail}"
            );
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

impl Control for Running {
    fn kill(&self) -> Result<()> {
        Ok(self.container.stop_with_timeout(Some(0))?)
    }

    fn restart(&self) -> Result<()> {
        let before = self.log()?.matches(self.ready).count();
        self.container.start()?;
        self.wait(before)
    }
}

fn request_for(image: &str, environment: &str) -> Result<ContainerRequest<GenericImage>> {
    let (repository, tag) = image.rsplit_once(':').context("an image is written NAME:TAG")?;
    let variables = environment.split_whitespace().filter_map(|pair| pair.split_once('='));
    let request = ContainerRequest::from(GenericImage::new(repository, tag));
    Ok(variables.fold(request, |request, (variable, value)| request.with_env_var(variable, value)))
}

pub(super) fn start(name: &str) -> Result<TestBroker> {
    // The ports are chosen here, so that a restart keeps them and Kafka can advertise them.
    let chosen = free_ports()?;
    let Recipe { image, url, ports, environment, command, files, ready, database } =
        recipe(name, chosen)?;
    let image = setting(&format!("{name}_image")).unwrap_or_else(|| image.to_owned());
    let mut request = request_for(&image, &environment)?.with_cmd(command.split_whitespace());
    let mut _database = None;
    if let Some(image) = database {
        let network = format!("ferrybus-{}", chosen[0]);
        let unpublished = |host: &mut HostConfig| host.publish_all_ports = Some(false);
        let beside = request_for(image, &environment)?.with_host_config_modifier(unpublished);
        let beside = beside.with_container_name(format!("{network}-database"));
        _database = Some(beside.with_network(&network).start().context(image)?);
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
    let container =
        request.with_host_config_modifier(loopback_only).start().context(image.clone())?;
    let running = Running { container, url: url.clone(), ready, _database };
    running.wait(0).context(image.clone())?;
    let is_stand_in = matches!(name, "sqs" | "kinesis" | "pubsub" | "servicebus");
    Ok(TestBroker {
        name: name.to_owned(),
        server: image + if is_stand_in { " (stand-in)" } else { "" },
        launcher: "testcontainers",
        detour: (name == "kafka").then_some([chosen[1], chosen[2]]),
        control: Some(Box::new(running)),
        url,
    })
}
