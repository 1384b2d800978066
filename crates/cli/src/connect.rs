//! Opening a broker, for a command that may create things or one that must not.

use anyhow::{Context, Result, bail};
use ferrybus::adapter::BrokerUrl;
use ferrybus::{Bus, ErrorKind};

pub const DEFAULT_BROKER: &str = "sqlite://ferrybus.db";

/// The same URL with `provision=false`.
pub fn without_provisioning(url: &str) -> Result<String> {
    with_provisioning(url, false)
}

fn with_provisioning(url: &str, is_on: bool) -> Result<String> {
    BrokerUrl::parse(url)?;
    let (base, query) = url.trim().split_once('?').unwrap_or((url.trim(), ""));
    let others = query.split('&').filter(|option| !option.starts_with("provision="));
    Ok(format!("{base}?provision={is_on}&{}", Vec::from_iter(others).join("&")))
}

pub fn check_feature(url: &str) -> Result<()> {
    let Some(feature) = ferrybus::missing_feature(url) else { return Ok(()) };
    bail!(
        "this build lacks the `{feature}` feature; in a clone of ferrybus, run \
         `cargo install --locked --path crates/cli --no-default-features --features {feature}`"
    )
}

/// On a database, this creates the tables.
pub async fn open(url: &str) -> Result<Bus> {
    check_feature(url)?;
    Ok(ferrybus::connect(url).await?.with_source("/ferrybus-cli"))
}

fn is_database(url: &BrokerUrl) -> bool {
    matches!(url.scheme(), "sqlite" | "postgres" | "postgresql")
}

/// On a database, this creates or upgrades the tables whatever the URL says.
pub async fn to_provision(url: &str) -> Result<Bus> {
    match is_database(&BrokerUrl::parse(url)?) {
        true => open(&with_provisioning(url, true)?).await,
        false => open(url).await,
    }
}

/// It creates nothing, so that a mistyped database does not pass for an empty one.
pub async fn existing(url: &str) -> Result<Bus> {
    let parsed = BrokerUrl::parse(url)?;
    if !is_database(&parsed) {
        return open(url).await;
    }
    check_feature(url)?;
    match ferrybus::connect(&without_provisioning(url)?).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(
                "ferrybus has no tables at {}://{}; check the URL",
                parsed.scheme(),
                parsed.hosts()
            )
        }
        connected => Ok(connected?.with_source("/ferrybus-cli")),
    }
}

/// An archive of an earlier release is upgraded, but none is created.
pub async fn existing_archive(url: &str) -> Result<Bus> {
    let kind = |error: &anyhow::Error| error.downcast_ref().map(ferrybus::Error::kind);
    match existing(url).await {
        Ok(bus) => bus.close().await,
        // Its tables are out of date. If the URL is at fault instead, opening it fails again.
        Err(error) if kind(&error) == Some(ErrorKind::Config) => {}
        Err(error) => return Err(error.context("there is no archive to open")),
    }
    open(url).await.context("cannot open the archive")
}
