//! Apache Artemis. A topic is a multicast address, and a group is a queue on it, or several if it is ordered.

mod management;
pub(crate) mod rebalance;
pub(crate) mod shards;

use std::sync::Arc;

use fe2o3_amqp::sasl_profile::SaslProfile;
use ferrybus_adapter_kit::{QueueSettings, TlsClient};
use ferrybus_core::Result;
use ferrybus_core::adapter::{BrokerUrl, errors::bad_url};
use percent_encoding::percent_decode_str;
use url::Url;

use self::management::Artemis;
use crate::admin::Admin;
use crate::connection::{Login, Peer};

pub(crate) fn open(
    url: &mut BrokerUrl,
    settings: QueueSettings,
) -> Result<(Arc<Peer>, Arc<dyn Admin>)> {
    let tls = TlsClient::take(url, "amqp1s")?;
    let form = || bad_url("it must be `amqp1://USER:PASSWORD@HOST:PORT`");
    let parsed = Url::parse(&url.without_options()?).map_err(|_| form())?;
    let host = parsed.host_str().filter(|host| !host.contains(',') && parsed.path().len() <= 1);
    let host = host.ok_or_else(form)?.trim_matches(['[', ']']).to_owned();
    let text = |encoded| percent_decode_str(encoded).decode_utf8_lossy().into_owned();
    let profile = match parsed.username() {
        "" => SaslProfile::Anonymous,
        user => SaslProfile::Plain {
            username: text(user),
            password: text(parsed.password().unwrap_or_default()),
        },
    };
    let port = parsed.port().unwrap_or(if tls.is_some() { 5671 } else { 5672 });
    let peer = Peer::new(host, port, tls, Login::Sasl(profile), settings.visibility_timeout / 2);
    Ok((peer.clone(), Arc::new(Artemis::new(peer, url.names()))))
}
