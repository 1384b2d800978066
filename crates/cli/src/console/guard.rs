//! Keeps out other sites' pages, and visitors with no token.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

const SHORTEST_TOKEN: usize = 16;
const ANSWER_HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

pub struct Guard {
    address: IpAddr,
    hosts: Vec<String>,
    token: Option<String>,
}

impl Guard {
    pub fn new(address: IpAddr, hosts: Vec<String>, token: Option<String>) -> Result<Self> {
        ensure!(
            token.is_some() || (address.is_loopback() && hosts.is_empty()),
            "others can reach the console there, so it needs --token or FERRYBUS_CONSOLE_TOKEN"
        );
        let is_fit = |token: &String| {
            token.len() >= SHORTEST_TOKEN && token.bytes().all(|c| c.is_ascii_graphic())
        };
        ensure!(
            token.iter().all(is_fit),
            "a token needs {SHORTEST_TOKEN} or more visible ASCII characters"
        );
        Ok(Self { address, hosts, token })
    }

    /// Another site can point a name of its own at this address, and would then count as the same origin.
    fn knows(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let is_it = |known: &str| {
            [authority.host(), host].iter().any(|name| name.eq_ignore_ascii_case(known))
        };
        match authority.host().trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() || ip == self.address || self.address.is_unspecified() => {
                true
            }
            _ => is_it("localhost") || self.hosts.iter().any(|known| is_it(known)),
        }
    }

    fn check(&self, request: &Request) -> Result<(), (StatusCode, &'static str)> {
        let header =
            |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let Some(host) = header("host").filter(|host| self.knows(host)) else {
            return Err((
                StatusCode::FORBIDDEN,
                "unknown Host; start the console with --allow-host NAME",
            ));
        };
        // The pages hold no data, and a runbook may link to them.
        if request.method() == Method::GET
            && matches!(request.uri().path(), "/" | "/groups" | "/sagas")
        {
            return Ok(());
        }
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| rest == host);
        if !matches!(header("sec-fetch-site"), None | Some("same-origin" | "none"))
            || !header("origin").is_none_or(is_own)
        {
            return Err((StatusCode::FORBIDDEN, "requests from other sites are refused"));
        }
        let given = header("authorization")
            .and_then(|value| value.strip_prefix("Bearer "))
            .unwrap_or_default();
        let is_wrong = |token: &String| !bool::from(token.as_bytes().ct_eq(given.as_bytes()));
        if !request.uri().path().starts_with("/page/") && self.token.iter().any(is_wrong) {
            return Err((StatusCode::UNAUTHORIZED, "the token is missing or wrong"));
        }
        Ok(())
    }
}

pub async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.check(&request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in ANSWER_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
