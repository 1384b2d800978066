use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use ferrybus::idempotency::{Claim, IdempotencyLayer};
use ferrybus::sqlx::{Any, AnyPool};
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tower::ServiceExt;

use crate::common::eventually;
use crate::{count, effect, effects, load_version_1, on_each, run};

#[derive(Clone)]
struct Server {
    pool: AnyPool,
    calls: Arc<AtomicUsize>,
    /// A request whose body is `wait` takes a permit first.
    gate: Arc<Semaphore>,
}

async fn pay(
    State(server): State<Server>,
    Extension(claim): Extension<Claim>,
    body: String,
) -> Response {
    let call = server.calls.fetch_add(1, Ordering::SeqCst) + 1;
    match &*body {
        "wait" => server.gate.acquire().await.expect("a permit").forget(),
        "error" => return (StatusCode::BAD_GATEWAY, call.to_string()).into_response(),
        "large" => return "x".repeat(2000).into_response(),
        "release" => {
            claim.release();
            return (StatusCode::SERVICE_UNAVAILABLE, call.to_string()).into_response();
        }
        _ => {}
    }
    let mut tx = server.pool.begin().await.expect("a transaction");
    effect(&mut tx, &call.to_string()).await.expect("a row");
    match claim
        .commit(tx, (StatusCode::CREATED, [("location", "/1")], call.to_string()).into_response())
        .await
    {
        Ok(response) => response.into_response(),
        Err(_) => StatusCode::CONFLICT.into_response(),
    }
}

async fn serve(
    pool: &AnyPool,
    tune: fn(IdempotencyLayer<Any>) -> IdempotencyLayer<Any>,
) -> (Router, Server) {
    let server =
        Server { pool: pool.clone(), calls: Arc::default(), gate: Arc::new(Semaphore::new(0)) };
    let layer = IdempotencyLayer::open(pool.clone(), |request| {
        Some(request.headers.get("client")?.to_str().ok()?.to_owned())
    });
    let layer = tune(layer.await.expect("a layer").max_body_bytes(1000));
    (
        Router::new().route("/pay", post(pay).get("page")).layer(layer).with_state(server.clone()),
        server,
    )
}

/// Gives the status, and then the body of a response that is no problem. A replay's starts with `=`.
async fn ask(app: &Router, target: &str, headers: &[(&str, &str)], body: &str) -> String {
    let (method, path) = target.split_once(' ').expect("a method");
    let request = headers
        .iter()
        .fold(Request::builder().method(method).uri(path), |request, (name, value)| {
            request.header(*name, *value)
        });
    let response =
        app.clone().oneshot(request.body(Body::from(body.to_owned())).expect("a request")).await;
    let (parts, body) = response.expect("a response").into_parts();
    if parts.headers.get("content-type").is_some_and(|media| media == "application/problem+json") {
        return parts.status.as_str().to_owned();
    }
    assert_eq!(parts.headers.contains_key("location"), parts.status == 201);
    let mark = if parts.headers.contains_key("idempotent-replayed") { "=" } else { "" };
    format!(
        "{} {mark}{}",
        parts.status.as_str(),
        String::from_utf8_lossy(&to_bytes(body, 9999).await.expect("a body"))
    )
}

async fn pay_with(app: &Router, key: &str, body: &str) -> String {
    ask(app, "POST /pay", &[("client", "ann"), ("idempotency-key", key)], body).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_requests_at_once_run_the_handler_once() {
    on_each(async |pool| {
        let (app, server) = serve(&pool, |layer| layer).await;
        let refused = AtomicUsize::new(0);
        let request = async |_| {
            let answer = pay_with(&app, "k", "wait").await;
            if answer == "409" && refused.fetch_add(1, Ordering::SeqCst) == 98 {
                server.gate.add_permits(100);
            }
            answer
        };
        let mut answers =
            tokio::time::timeout(Duration::from_secs(60), join_all((0..100).map(request)))
                .await
                .unwrap();
        answers.sort();
        assert_eq!(answers, [vec!["201 1"], vec!["409"; 99]].concat());
        assert_eq!(
            (pay_with(&app, "\"k\"", "wait").await, effects(&pool).await.len()),
            ("201 =1".into(), 1)
        );
    })
    .await;
}

#[tokio::test]
async fn each_kind_of_request_gets_its_answer() {
    on_each(async |pool| {
        let (app, _) = serve(&pool, |layer| layer).await;
        let (ann, bob, key) = (("client", "ann"), ("client", "bob"), ("idempotency-key", "k"));
        let requests: [(_, &[_], _, _); 9] = [
            ("POST /pay", &[ann, key], "a", "201 1"),
            ("POST /pay", &[ann, key], "b", "422"),
            ("POST /pay?x", &[ann, key], "a", "422"),
            ("POST /pay", &[bob, key], "a", "201 2"),
            ("POST /pay", &[ann], "a", "400"),
            ("POST /pay", &[ann, key, key], "a", "400"),
            ("POST /pay", &[ann, ("idempotency-key", "\"k")], "a", "400"),
            ("POST /pay", &[key], "a", "401"),
            ("GET /pay", &[], "", "200 page"),
        ];
        for (target, headers, body, expected) in requests {
            assert_eq!(
                ask(&app, target, headers, body).await,
                expected,
                "{target} {headers:?} {body}"
            );
        }
        let too_much = "x".repeat(1001);
        for (key, body, expected) in [
            ("e", "error", ["502 3", "502 =3"]),
            ("r", "release", ["503 4", "503 5"]),
            ("l", "large", ["500", "500"]),
            ("t", &too_much, ["413", "413"]),
        ] {
            assert_eq!(
                [pay_with(&app, key, body).await, pay_with(&app, key, body).await],
                expected
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_request_that_has_lost_its_key_cannot_commit() {
    on_each(async |pool| {
        let ((frozen, first), (other, second)) =
            (serve(&pool, |layer| layer).await, serve(&pool, |layer| layer).await);
        let takeover = async {
            eventually("a call", async || first.calls.load(Ordering::SeqCst) == 1).await;
            run(&pool, "UPDATE ferrybus_idempotency SET locked_until = 0").await;
            second.gate.add_permits(1);
            assert_eq!(pay_with(&other, "k", "wait").await, "201 1");
            first.gate.add_permits(1);
        };
        assert_eq!(tokio::join!(pay_with(&frozen, "k", "wait"), takeover).0, "409 ");
        assert_eq!(effects(&pool).await.len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_handler_finishes_after_its_client_hangs_up_and_its_response_expires() {
    on_each(async |pool| {
        let (app, server) = serve(&pool, |layer| layer.retention(Duration::from_millis(200))).await;
        tokio::select! {
            answer = pay_with(&app, "k", "wait") => panic!("{answer}"),
            () = eventually("a call", async || server.calls.load(Ordering::SeqCst) == 1) => {}
        }
        server.gate.add_permits(1);
        eventually("the effect", async || count(&pool, "effects").await == 1).await;
        eventually("the key to be free", async || pay_with(&app, "k", "another").await == "201 2")
            .await;
    })
    .await;
}

#[tokio::test]
async fn a_slow_request_renews_its_key() {
    on_each(async |pool| {
        let (app, server) = serve(&pool, |layer| layer.lease(Duration::from_millis(300))).await;
        let watching = async {
            eventually("a call", async || server.calls.load(Ordering::SeqCst) == 1).await;
            run(&pool, "UPDATE ferrybus_idempotency SET locked_until = 0").await;
            eventually("a renewal", async || {
                count(&pool, "ferrybus_idempotency WHERE locked_until > 0").await == 1
            })
            .await;
            server.gate.add_permits(1);
        };
        assert_eq!(tokio::join!(pay_with(&app, "k", "wait"), watching).0, "201 1");
    })
    .await;
}

#[tokio::test]
async fn a_response_of_schema_1_is_still_replayed() {
    on_each(async |pool| {
        load_version_1(&pool, "idempotency").await;
        assert_eq!(pay_with(&serve(&pool, |layer| layer).await.0, "k", "a").await, "201 =old");
    })
    .await;
}
