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
use ferrybus::sqlx::{self, Any, AnyPool};
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tower::ServiceExt;

use crate::common::eventually;
use crate::{connect, count, effect, effects, load_version_1, on_each, postgres_urls, run};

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
        "busy" => return (StatusCode::TOO_MANY_REQUESTS, call.to_string()).into_response(),
        "down" => return (StatusCode::SERVICE_UNAVAILABLE, call.to_string()).into_response(),
        "release" => {
            claim.release();
            return (StatusCode::BAD_GATEWAY, call.to_string()).into_response();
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

/// Returns the status, and then the body of a response that is no problem. A replay's starts with `=`.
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
        let (too_much, large) = ("x".repeat(1001), "x".repeat(2000));
        for (key, body, expected) in [
            ("e", "error", ["502 3", "502 =3"]),
            ("r", "release", ["502 4", "502 5"]),
            ("b", "busy", ["429 6", "429 7"]),
            ("d", "down", ["503 8", "503 9"]),
            ("l", "large", [&format!("200 {large}"), &format!("200 ={large}")]),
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
        let (app, server) = serve(&pool, |layer| layer.lease(Duration::from_secs(3))).await;
        let watching = async {
            eventually("a call", async || server.calls.load(Ordering::SeqCst) == 1).await;
            run(&pool, "UPDATE ferrybus_idempotency SET locked_until = 0").await;
            eventually("a renewal", async || {
                count(&pool, "ferrybus_idempotency_leases").await == 1
            })
            .await;
            assert_eq!(pay_with(&app, "k", "wait").await, "409");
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

async fn layer_for_anyone(pool: &AnyPool) -> IdempotencyLayer<Any> {
    IdempotencyLayer::open(pool.clone(), |_| Some("ann".into())).await.expect("a layer")
}

async fn post_to(app: &Router, path: &str) -> Response {
    let request = Request::post(path).header("idempotency-key", "k").body(Body::empty());
    app.clone().oneshot(request.expect("a request")).await.expect("a response")
}

#[tokio::test]
async fn a_response_too_large_to_store_is_sent_whole_and_stays_a_success() {
    const SIZE: usize = 17 << 20;
    on_each(async |pool| {
        let streamed = async || {
            let chunks = (0..17).map(|_| Ok::<_, std::io::Error>(vec![0_u8; 1 << 20]));
            (StatusCode::CREATED, Body::from_stream(futures_util::stream::iter(chunks)))
        };
        let committed = async |State(pool): State<AnyPool>, Extension(claim): Extension<Claim>| {
            let response = (StatusCode::CREATED, vec![0_u8; SIZE]).into_response();
            claim.commit(pool.begin().await.unwrap(), response).await.unwrap()
        };
        let app =
            Router::new().route("/streamed", post(streamed)).route("/committed", post(committed));
        let app = app.layer(layer_for_anyone(&pool).await).with_state(pool.clone());
        for path in ["/streamed", "/committed"] {
            for (size, is_omitted) in [(SIZE, false), (0, true)] {
                let (parts, body) = post_to(&app, path).await.into_parts();
                let has_mark = parts.headers.contains_key("idempotent-body-omitted");
                let body = to_bytes(body, usize::MAX).await.unwrap();
                assert_eq!(
                    (parts.status, body.len(), has_mark),
                    (StatusCode::CREATED, size, is_omitted)
                );
            }
            run(&pool, "DELETE FROM ferrybus_idempotency").await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_cookie_is_sent_once_and_never_stored() {
    on_each(async |pool| {
        let log_in = async || [("set-cookie", "session=hunter2"), ("etag", "1")];
        let app = Router::new().route("/", post(log_in)).layer(layer_for_anyone(&pool).await);
        for has_cookie in [true, false] {
            let headers = post_to(&app, "/").await.headers().clone();
            assert_eq!(
                (headers.contains_key("set-cookie"), headers.contains_key("etag")),
                (has_cookie, true)
            );
        }
        let stored = sqlx::query_scalar::<_, Vec<u8>>("SELECT headers FROM ferrybus_idempotency");
        assert!(
            !String::from_utf8_lossy(&stored.fetch_one(&pool).await.unwrap()).contains("hunter2")
        );
    })
    .await;
}

#[tokio::test]
async fn two_paths_inside_nests_are_different_requests() {
    on_each(async |pool| {
        let inner = Router::new().route("/pay", post("paid")).layer(layer_for_anyone(&pool).await);
        let app = Router::new().nest("/ann", inner.clone()).nest("/bob", inner);
        assert_eq!(post_to(&app, "/ann/pay").await.status(), 200);
        assert_eq!(post_to(&app, "/bob/pay").await.status(), 422);
    })
    .await;
}

#[tokio::test]
async fn a_hung_handler_is_cancelled_and_frees_its_key() {
    on_each(async |pool| {
        let (hanging, _) = serve(&pool, |layer| layer.timeout(Duration::from_millis(200))).await;
        assert_eq!(pay_with(&hanging, "k", "wait").await, "504");
        let (app, server) = serve(&pool, |layer| layer).await;
        server.gate.add_permits(1);
        assert_eq!(pay_with(&app, "k", "wait").await, "201 1");
    })
    .await;
}

#[tokio::test]
async fn a_commit_that_the_server_refuses_frees_the_key() {
    on_each(async |pool| {
        let parent = "DROP TABLE effects; CREATE TABLE parents (what text PRIMARY KEY); INSERT INTO parents VALUES ('2');
            CREATE TABLE effects (what text REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";
        run(&pool, parent).await;
        let (app, _) = serve(&pool, |layer| layer).await;
        for expected in ["409 ", "201 2", "201 =2"] {
            assert_eq!(pay_with(&app, "k", "a").await, expected);
        }
    })
    .await;
}

/// All the transactions are open together, and each spans a renewal of its key.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres, pgbouncer"]
async fn serializable_transactions_commit_their_responses() {
    for url in postgres_urls().await {
        let (pool, together) = (connect(&url).await, Arc::new(tokio::sync::Barrier::new(5)));
        let layer = layer_for_anyone(&pool).await.lease(Duration::from_secs(1));
        let pay = async move |State(pool): State<AnyPool>, Extension(claim): Extension<Claim>| {
            let tx = pool.begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1").await.unwrap();
            together.wait().await;
            let renewed =
                "ferrybus_idempotency_leases WHERE locked_until > extract(epoch FROM now()) * 1000";
            while count(&pool, renewed).await < 5 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            together.wait().await;
            claim.commit(tx, "paid".into_response()).await.unwrap()
        };
        let app = Router::new().route("/pay", post(pay)).layer(layer).with_state(pool.clone());
        let answers = join_all(["a", "b", "c", "d", "e"].map(|key| pay_with(&app, key, ""))).await;
        assert_eq!(answers, ["200 paid"; 5]);
    }
}
