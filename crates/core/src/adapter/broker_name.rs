//! The name by which an archive knows a broker. It is stored, so it must not change between releases.

use percent_encoding::percent_decode_str;

/// The options that choose a server, or a part of one.
const PLACING_OPTIONS: [&str; 6] = ["account", "dbname", "endpoint", "host", "namespace", "port"];

/// The same for every way to write a broker's URL that differs only in logins and tuning.
pub(super) fn default_broker_name(
    scheme: &str,
    address: &str,
    options: &[(String, String)],
) -> String {
    let scheme = match scheme {
        "kafkas" | "amqps" | "amqp1s" => &scheme[..scheme.len() - 1],
        "postgresql" => "postgres",
        other => other,
    };
    let address = match scheme {
        "sqlite" => {
            let path = percent_decode_str(address).decode_utf8_lossy();
            std::path::absolute(&*path).map_or(path.to_string(), |path| path.display().to_string())
        }
        // A connection string has the key beside the endpoint.
        "servicebus" => {
            let parts = Vec::from_iter(address.split(';'));
            let endpoint = parts.iter().find_map(|part| part.split_once("sb://"));
            let host = endpoint.map_or(address, |(_, host)| host).rsplit('@').next();
            let host = host.unwrap_or_default().trim_end_matches('/');
            if host.contains('=') { String::new() } else { host.to_ascii_lowercase() }
        }
        _ => {
            let without_login = address.rsplit('@').next().unwrap_or_default();
            let (hosts, path) = without_login.split_once('/').unwrap_or((without_login, ""));
            let mut hosts = Vec::from_iter(hosts.split(',').map(str::to_ascii_lowercase));
            hosts.sort();
            let path = percent_decode_str(path).decode_utf8_lossy();
            format!("{}/{path}", hosts.join(",")).trim_end_matches('/').to_owned()
        }
    };
    let placing = PLACING_OPTIONS.iter().filter_map(|name| {
        let (_, value) = options.iter().find(|option| option.0 == *name)?;
        Some(format!(",{name}={}", value.rsplit('@').next().unwrap_or_default()))
    });
    format!("{scheme}://{address}{}", String::from_iter(placing))
}
