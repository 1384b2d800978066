//! The protocol and the SASL login, from a URL to librdkafka's properties.

use std::collections::BTreeMap;

use ferrybus_adapter_kit::is_loopback_host;
use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{Error, ErrorKind, Result};

const MECHANISMS: [&str; 3] = ["plain", "scram-sha-256", "scram-sha-512"];

pub(crate) fn properties(url: &mut BrokerUrl) -> Result<Vec<(&'static str, String)>> {
    let mut properties = Vec::new();
    let mechanism = url.take::<String>("sasl")?.map(|name| name.to_lowercase());
    match (&mechanism, url.login()) {
        (None, None) => {}
        (Some(name), Some((user, Some(password)))) if MECHANISMS.contains(&&**name) => properties
            .extend([
                ("sasl.mechanism", name.to_uppercase()),
                ("sasl.username", user),
                ("sasl.password", password),
            ]),
        _ => {
            let names = MECHANISMS.join(", ");
            return Err(errors::bad_url(format_args!(
                "a login needs `USER:PASSWORD@`, and option `sasl` as one of {names}"
            )));
        }
    }
    let protocol = match (mechanism.is_some(), url.scheme() == "kafkas") {
        (false, false) => return Ok(properties),
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    properties.push(("security.protocol", protocol.to_owned()));
    Ok(properties)
}

/// Refuses to send a password in the clear to another machine.
///
/// It looks at the final properties, since the builder's can choose the login and the servers too.
pub(crate) fn check_password_is_protected(
    servers: &str,
    properties: &BTreeMap<String, String>,
) -> Result<()> {
    // librdkafka has two names for some properties, and either may win.
    let values = |names: &'static [&str]| names.iter().filter_map(|name| properties.get(*name));
    let is_set = |names, to| values(names).any(|value| value.trim().eq_ignore_ascii_case(to));
    let is_in_the_clear = is_set(&["security.protocol"], "sasl_plaintext")
        && is_set(&["sasl.mechanism", "sasl.mechanisms"], "plain");
    let lists = values(&["bootstrap.servers", "metadata.broker.list"]).map(String::as_str);
    let is_local = lists.chain([servers]).flat_map(|list| list.split(',')).all(is_loopback_server);
    if is_in_the_clear && !is_local {
        return Err(Error::new(
            ErrorKind::Config,
            "`sasl=plain` on `kafka://` would send the password in the clear; use `kafkas://`, \
             or add `allow_plaintext_password=true` if the network is protected in another way",
        ));
    }
    Ok(())
}

fn is_loopback_server(server: &str) -> bool {
    let server = server.trim();
    // librdkafka takes an IPv6 address with no brackets to have no port.
    let has_port = server.contains("]:") || server.matches(':').count() == 1;
    is_loopback_host(server.rsplit_once(':').filter(|_| has_port).map_or(server, |(host, _)| host))
}
