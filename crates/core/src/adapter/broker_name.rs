//! The name by which an archive knows a broker. It is stored, so it must not change between releases.

use percent_encoding::percent_decode_str;

/// The options that choose a server, or a part of one. An archive may append an account, so that is last.
const PLACING_OPTIONS: [&str; 6] = ["dbname", "endpoint", "host", "namespace", "port", "account"];

/// The host, with its port only if that is a number. Anything else may be the start of a password.
fn host_and_port(text: &str) -> String {
    let is_port = |(_, port): &(&str, &str)| port.bytes().all(|c| c.is_ascii_digit() || c == b']');
    let host = text.rsplit_once(':').filter(|parts| !is_port(parts)).map_or(text, |parts| parts.0);
    host.to_ascii_lowercase()
}

/// What places a PostgreSQL broker beside its address: the variables that complete that, and its schema.
fn postgres_details(address: &str, options: &[(String, String)]) -> String {
    let option = |name: &str| options.iter().find(|option| option.0 == name).map(|it| it.1.clone());
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (login, rest) = address.rsplit_once('@').unwrap_or(("", address));
    let (host, database) = rest.split_once('/').unwrap_or((rest, ""));
    // With no database named, PostgreSQL takes the user's name.
    let user = login.split(':').next().filter(|user| !user.is_empty()).map(str::to_owned);
    let user = option("user").or(user).or_else(|| variable("PGUSER"));
    let settings = option("options").or_else(|| variable("PGOPTIONS")).unwrap_or_default();
    let schema = settings.split_once("search_path=").and_then(|(_, rest)| rest.split(' ').next());
    let details = [
        ("dbname", variable("PGDATABASE").or(user).filter(|_| database.is_empty())),
        ("host", variable("PGHOST").filter(|_| host.is_empty())),
        ("port", variable("PGPORT").filter(|_| !host.contains(':'))),
        ("search_path", schema.map(str::to_owned)),
    ];
    let unnamed = details.into_iter().filter(|(name, _)| option(name).is_none());
    unnamed.filter_map(|(name, value)| Some(format!(",{name}={}", value?))).collect()
}

/// The same for every way to write a broker's URL that differs only in logins and tuning.
pub(super) fn default_broker_name(
    scheme: &str,
    address: &str,
    options: &[(String, String)],
) -> String {
    let scheme = match scheme {
        "kafkas" | "amqps" | "amqp1s" | "natss" => &scheme[..scheme.len() - 1],
        "postgresql" => "postgres",
        other => other,
    };
    let details =
        if scheme == "postgres" { postgres_details(address, options) } else { String::new() };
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
            let mut hosts = Vec::from_iter(hosts.split(',').map(host_and_port));
            hosts.sort();
            let path = percent_decode_str(path).decode_utf8_lossy();
            format!("{}/{path}", hosts.join(",")).trim_end_matches('/').to_owned()
        }
    };
    let placing = PLACING_OPTIONS.iter().filter_map(|name| {
        let (_, value) = options.iter().find(|option| option.0 == *name)?;
        Some(format!(",{name}={}", value.rsplit('@').next().unwrap_or_default()))
    });
    format!("{scheme}://{address}{details}{}", String::from_iter(placing))
}
