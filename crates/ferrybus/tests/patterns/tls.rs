//! PostgreSQL with a private CA and a client certificate.

use ferrybus::sqlx::{Connection, PgConnection};

use crate::common::brokers::{brokers, url_of};
use crate::common::eventually;
use crate::{connect, count, run};

/// The database `template1` of this server asks for a client certificate.
fn guarded(certificate: &str) -> (String, String) {
    let (server, tls) = (url_of("postgres-tls"), brokers(&["certificates"]).expect("certificates"));
    let files =
        format!("sslrootcert={tls}/ca.pem&sslcert={certificate}.pem&sslkey={certificate}.key");
    (format!("{server}?dbname=template1&sslmode=verify-full&{}", files.replace("TLS", &tls)), tls)
}

#[tokio::test]
#[ignore = "needs postgres-tls"]
async fn a_client_certificate_is_read_again_for_each_connection() {
    let folder = tempfile::tempdir().unwrap();
    let current = format!("{}/current", folder.path().display());
    let (url, tls) = guarded(&current);
    let install = |holder| {
        for ending in ["pem", "key"] {
            std::fs::copy(format!("{tls}/{holder}.{ending}"), format!("{current}.{ending}"))
                .unwrap();
        }
    };
    install("client");
    let (admin, name) = (connect(&url_of("postgres-tls")).await, fastrand::u32(..));
    let bus = ferrybus::connect(&format!("{url}&application_name=n{name}")).await.unwrap();
    let ours = format!("pg_stat_activity WHERE application_name = 'n{name}'");
    assert!(count(&admin, &ours).await > 0);
    install("stranger");
    run(&admin, &format!("SELECT pg_terminate_backend(pid) FROM {ours}")).await;
    let is_refused =
        |error: ferrybus::Error| error.is_temporary() && error.to_string().contains("alert");
    eventually("a refusal", async || bus.ping().await.is_err_and(is_refused)).await;
    install("client");
    eventually("a connection", async || bus.ping().await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs postgres-tls"]
async fn another_program_on_the_machine_cannot_borrow_the_client_certificate() {
    let (url, _) = guarded("TLS/client");
    let pool = connect(&url).await;
    let known = pool.connect_options().database_url.to_string();
    PgConnection::connect(&known).await.unwrap();
    assert!(
        PgConnection::connect(&format!("{known}&application_name={}", "0".repeat(40)))
            .await
            .is_err()
    );
}
