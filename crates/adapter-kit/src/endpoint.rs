//! Checks on the address that a URL names.

use std::net::IpAddr;

/// Whether this is `http://HOST[:PORT]` or `https://HOST[:PORT]`, and so safe to show.
pub fn is_endpoint(uri: &http::Uri) -> bool {
    matches!(uri.scheme_str(), Some("http" | "https"))
        && uri.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        && uri.path_and_query().is_none_or(|rest| rest == "/")
}

/// Whether it is on this machine, where no cloud credentials are looked for.
pub fn is_loopback(uri: &http::Uri) -> bool {
    is_loopback_host(uri.host().unwrap_or_default())
}

/// Whether this name or address is of this machine. No name is looked up.
pub fn is_loopback_host(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
