use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::broker_name::default_broker_name;
use super::errors::bad_url;
use super::{Names, Provision};
use crate::Result;

/// A broker's URL: `SCHEME://ADDRESS?OPTIONS`. An adapter takes the options that it knows, and
/// then calls [`finish`](Self::finish). Errors and `Debug` never show the address.
#[derive(Clone)]
pub struct BrokerUrl {
    scheme: String,
    address: String,
    options: Vec<(String, String)>,
    known: Vec<&'static str>,
    names: Names,
    provision: Provision,
    broker_name: String,
}

impl BrokerUrl {
    /// Reads a URL, with the options that every broker has: `namespace`, `provision`, `alias` and
    /// `broker_name`.
    pub fn parse(url: &str) -> Result<Self> {
        let mut url = Self::split(url)?;
        let default_name = default_broker_name(&url.scheme, &url.address, &url.options);
        if let Some(namespace) = url.take::<String>("namespace")? {
            url.names = Names::in_namespace(&namespace)?;
        }
        for (ours, theirs) in url.take_pairs("alias")? {
            url.names.add_alias(&ours, &theirs)?;
        }
        url.provision = match url.take::<String>("provision")?.as_deref() {
            None | Some("true") => Provision::Create,
            Some("false") => Provision::Verify,
            Some("temporary") => Provision::Temporary,
            Some(_) => return Err(bad_url("option `provision` must be true, false or temporary")),
        };
        url.broker_name = url.take("broker_name")?.unwrap_or(default_name);
        Ok(url)
    }

    /// Reads a URL that must have one of these schemes.
    pub fn parse_for(schemes: &[&str], url: &str) -> Result<Self> {
        Self::parse(url)?.require_scheme(schemes)
    }

    /// As [`parse_for`](Self::parse_for), for a server that is no broker and so has no common options.
    pub fn parse_for_service(schemes: &[&str], url: &str) -> Result<Self> {
        Self::split(url)?.require_scheme(schemes)
    }

    fn split(url: &str) -> Result<Self> {
        let start = url.trim().split_once("://").map_or("", |parts| parts.0);
        if start.starts_with("jdbc:") || start.starts_with("postgresql+") {
            return Err(bad_url(
                "it is for JDBC or SQLAlchemy; start it with the scheme alone, as in `postgresql://`",
            ));
        }
        let (scheme, rest) = url
            .trim()
            .split_once("://")
            .filter(|(scheme, _)| {
                !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric())
            })
            .ok_or_else(|| {
                bad_url(
                    "it must start with a scheme, as in `sqlite://bus.db` or `kafka://host:9092`",
                )
            })?;
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let url = Self {
            scheme: scheme.to_ascii_lowercase(),
            address: address.to_owned(),
            options: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
            known: Vec::new(),
            names: Names::default(),
            provision: Provision::Create,
            broker_name: String::new(),
        };
        // What stands before such a `?` is a part of a password, and must not become the name.
        if url.options.iter().any(|(name, _)| name.contains('@')) {
            url.finish()?;
        }
        Ok(url)
    }

    fn require_scheme(self, schemes: &[&str]) -> Result<Self> {
        if !schemes.contains(&self.scheme()) {
            return Err(bad_url(format_args!("the scheme must be {}", schemes.join(" or "))));
        }
        Ok(self)
    }

    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// What stands between `://` and `?`, as written. It may hold credentials.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The address after its login, with no `/` at the end.
    pub fn hosts(&self) -> &str {
        self.address.rsplit('@').next().unwrap_or_default().trim_end_matches('/')
    }

    /// The user and the password of `USER[:PASSWORD]@`, percent-decoded.
    pub fn login(&self) -> Option<(String, Option<String>)> {
        let mut parts =
            self.address.rsplit_once('@').filter(|it| !it.0.is_empty())?.0.splitn(2, ':');
        let mut next = || Some(percent_decode_str(parts.next()?).decode_utf8_lossy().into_owned());
        Some((next()?, next()))
    }

    /// The URL without its options, for a client that reads `USER:PASSWORD@HOST/PATH` itself.
    pub fn without_options(&self) -> Result<String> {
        // Otherwise a part of the password would be taken for the host, and shown in errors.
        let path = self.address.split_once('/').unwrap_or_default().1;
        if self.address.contains('#') || path.contains('@') {
            return Err(bad_url(
                "in a password or path, write `#` as %23, `/` as %2F and `@` as %40",
            ));
        }
        Ok(format!("{}://{}", self.scheme, self.address))
    }

    /// Resource names under the URL's `namespace` and `alias` options.
    pub fn names(&self) -> Names {
        self.names.clone()
    }

    /// The URL's `provision` option.
    pub fn provision(&self) -> Provision {
        self.provision
    }

    /// The URL's `broker_name` option, or else its address and namespace with no credentials.
    pub fn broker_name(&self) -> &str {
        &self.broker_name
    }

    /// Takes an option out of the URL.
    pub fn take<T: FromStr<Err: fmt::Display>>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.known.push(name);
        let mut given = self.options.extract_if(.., |option| option.0 == name);
        match (given.next(), given.next()) {
            (None, _) => Ok(None),
            (Some((_, value)), None) => value
                .parse()
                .map(Some)
                .map_err(|cause| bad_url(format_args!("option `{name}`: {cause}"))),
            _ => Err(bad_url(format_args!("option `{name}` is given twice"))),
        }
    }

    /// Takes every value of an option that the list in an error leaves out, such as one that is refused.
    pub fn take_unlisted(&mut self, name: &str) -> Vec<String> {
        self.options.extract_if(.., |option| option.0 == name).map(|option| option.1).collect()
    }

    /// Takes every value of an option that may repeat.
    pub fn take_all(&mut self, name: &'static str) -> Vec<String> {
        self.known.push(name);
        self.take_unlisted(name)
    }

    /// Lets an option also be written under the name that the broker's own clients use.
    pub fn allow_synonym(&mut self, synonym: &str, name: &str) {
        let given = self.options.iter_mut().filter(|option| option.0 == synonym);
        given.for_each(|option| option.0 = name.to_owned());
    }

    /// Takes an option that may repeat, and is written `NAME:VALUE`.
    pub fn take_pairs(&mut self, name: &'static str) -> Result<Vec<(String, String)>> {
        self.known.push(name);
        let split = |(_, pair): (String, String)| match pair.split_once(':') {
            Some((left, right)) if !left.is_empty() => Ok((left.to_owned(), right.to_owned())),
            _ => {
                Err(bad_url(format_args!("option `{name}` needs two parts, with `:` between them")))
            }
        };
        self.options.extract_if(.., |option| option.0 == name).map(split).collect()
    }

    /// Takes an option that is a time within `allowed`, written like `10s` or `5min`.
    pub fn take_duration(
        &mut self,
        name: &'static str,
        allowed: RangeInclusive<Duration>,
    ) -> Result<Option<Duration>> {
        match self.take::<humantime::Duration>(name)?.map(Duration::from) {
            Some(time) if !allowed.contains(&time) => Err(bad_url(format_args!(
                "option `{name}` must be from {:?} to {:?}",
                allowed.start(),
                allowed.end()
            ))),
            time => Ok(time),
        }
    }

    /// Fails if an option is left that nobody took.
    pub fn finish(&self) -> Result<()> {
        let Some((name, _)) = self.options.first() else { return Ok(()) };
        // A `?` in a password makes the rest of the password look like an option.
        if self.options.iter().any(|(name, value)| name.contains('@') || value.contains('@')) {
            return Err(bad_url("it has an unknown option; write a `?` in a password as %3F"));
        }
        Err(bad_url(format_args!(
            "unknown option {name:?}; {} has: {}",
            self.scheme,
            self.known.join(", ")
        )))
    }
}

impl fmt::Debug for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://…", self.scheme)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(url: &str) -> String {
        BrokerUrl::parse(url).and_then(|url| url.finish()).unwrap_err().to_string()
    }

    #[test]
    fn common_options_are_read() {
        let url = BrokerUrl::parse("KAFKA://a:1,b:2?namespace=test&provision=false").unwrap();
        assert_eq!(
            (url.scheme(), url.address(), url.provision()),
            ("kafka", "a:1,b:2", Provision::Verify)
        );
        assert_eq!(url.names().plain("orders"), "test--orders");
    }

    #[test]
    fn a_login_is_decoded_and_kept_apart_from_the_hosts() {
        let read =
            |url| BrokerUrl::parse(url).map(|it| (it.login(), it.hosts().to_owned())).unwrap();
        let login = Some(("a:b".into(), Some("c@d:e/".into())));
        assert_eq!(read("nats://a%3Ab:c@d:e%2F@h:1,i:2/?namespace=n"), (login, "h:1,i:2".into()));
        assert_eq!(read("nats://token@h"), (Some(("token".into(), None)), "h".into()));
        assert_eq!(read("nats://h:1"), (None, "h:1".into()));
    }

    #[test]
    fn an_alias_replaces_one_name() {
        let url = "sqs://a?namespace=n&alias=orders:arn:x&alias=n--n--g--dead:Their--DLQ";
        let names = BrokerUrl::parse(url).unwrap().names();
        assert_eq!(
            [names.plain("orders"), names.of_group("n", "g", "dead")],
            ["arn:x", "Their--DLQ"]
        );
        assert_eq!(names.of_group("orders", "g", "dead"), "n--orders--g--dead");
        assert!(names.is_alias("arn:x") && !names.is_alias("n--jobs"));
    }

    #[test]
    fn a_broker_has_one_name_and_no_secret_in_it() {
        for (url, name) in [
            ("kafkas://u:hunter2@B:1,a:1?sasl=plain", "kafka://a:1,b:1"),
            ("amqp://u:hunter2@h/%2f?namespace=n", "amqp://h,namespace=n"),
            ("amqp://u:hunter2?a=b@h", "amqp://u"),
            ("postgres://h:1/db?options=-c search_path=a", "postgres://h:1/db,search_path=a"),
            ("amqp://h/shop", "amqp://h/shop"),
            ("sqs://eu-west-1?account=1", "sqs://eu-west-1,account=1"),
            ("servicebus://SharedAccessKey=hunter2;Endpoint=sb://shop/", "servicebus://shop"),
            ("postgres://h/db?password=hunter2&broker_name=live", "live"),
        ] {
            assert_eq!(BrokerUrl::parse(url).unwrap().broker_name(), name);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        assert!(problem("kafka://a?alias=orders").contains("`alias`"));
        assert!(problem("kafka://a?alias=a:b&alias=a:c").contains("two aliases"));
        assert!(problem("localhost:9092").contains("scheme"));
        assert!(problem("jdbc:postgresql://h/db").contains("JDBC"));
        assert!(problem("postgresql+psycopg2://h/db").contains("SQLAlchemy"));
        assert!(problem("kafka://a?namspace=x").contains("\"namspace\""));
        assert!(problem("kafka://a?provision=no").contains("`provision`"));
        assert!(problem("kafka://a?namespace=a&namespace=b").contains("twice"));
    }

    #[test]
    fn no_part_of_a_password_is_shown() {
        for url in ["amqp://u:x?hunter2@host", "amqp://u:x?hunter2&a=b@host", "u:hunter2@host"] {
            assert!(!problem(url).contains("hunter2"), "{url}");
        }
    }
}
