//! What other crates build on: codecs, handler wrappers and domain events.

use std::collections::HashSet;
use std::sync::Arc;

use ferrybus::{
    Bytes, Context, Dispatcher, DomainEvent, HandlerError, HandlerResult, IntegrationEvent,
    Message, RawBytes,
};
use tokio::sync::Mutex;

use crate::{JOBS, Queued};

#[derive(IntegrationEvent)]
#[event(name = "image.taken", version = 3, topic = JOBS, codec = RawBytes)]
struct Image(Bytes);

impl AsRef<[u8]> for Image {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Bytes> for Image {
    fn from(bytes: Bytes) -> Self {
        Self(bytes)
    }
}

#[test]
fn an_event_can_name_its_codec_and_version() {
    let message = Message::from_event(&Image(Bytes::from_static(b"\xff\0"))).unwrap();
    assert_eq!((message.body(), message.event_type()), (&b"\xff\0"[..], Some("image.taken")));
    let headers = ["ce_dataversion", "content-type"].map(|name| message.headers().get_str(name));
    assert_eq!(headers, [Some("3"), Some("application/octet-stream")]);
}

#[derive(Clone, Default)]
struct Tables {
    handled: HashSet<(String, String)>,
    total: u32,
}

/// A wrapper in the manner of an inbox: the handler's writes and the record of its message commit together.
async fn in_transaction<E>(
    event: E,
    cx: Context<Arc<Mutex<Tables>>>,
    handler: impl AsyncFn(E, u32, &mut Tables) -> HandlerResult,
) -> HandlerResult {
    let mut tables = cx.state().lock().await;
    let mut transaction = tables.clone();
    if transaction
        .handled
        .insert((cx.group().to_owned(), cx.message().id().ok_or("no id")?.to_owned()))
    {
        handler(event, cx.attempt(), &mut transaction).await?;
        *tables = transaction;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_wrapper_can_run_a_handler_in_a_transaction() {
    async fn add(job: Queued, attempt: u32, tables: &mut Tables) -> HandlerResult {
        tables.total += job.0;
        if attempt == 1 { Err("after the write".into()) } else { Ok(()) }
    }
    let (bus, tables) =
        (ferrybus::connect("memory://").await.unwrap(), Arc::<Mutex<Tables>>::default());
    let consumer =
        bus.consumer("g").state(tables.clone()).on(|job, cx| in_transaction(job, cx, add));
    let running = consumer.max_messages(2).start().await.unwrap();
    for _ in 0..2 {
        bus.publish_message(&JOBS, Message::from_event(&Queued(5)).unwrap().with_id("same"))
            .await
            .unwrap();
    }
    running.stopped().await;
    assert_eq!(tables.lock().await.total, 5);
}

#[derive(DomainEvent)]
struct Counted(u32);

#[derive(DomainEvent)]
struct Unheard;

#[tokio::test]
async fn domain_handlers_run_in_order_and_stop_at_an_error() {
    async fn log(event: &Counted, lines: &mut Vec<u32>) -> HandlerResult {
        lines.push(event.0);
        Ok(())
    }
    async fn refuse_zero(event: &Counted, _: &mut Vec<u32>) -> HandlerResult {
        if event.0 == 0 { Err(HandlerError::permanent("zero")) } else { Ok(()) }
    }
    let dispatcher = Dispatcher::new().on(log).on(refuse_zero).on(log);
    let dispatching = tokio::spawn(async move {
        let mut lines = Vec::new();
        dispatcher.dispatch(&Counted(1), &mut lines).await.unwrap();
        dispatcher.dispatch(&Unheard, &mut lines).await.unwrap();
        (dispatcher.dispatch(&Counted(0), &mut lines).await.unwrap_err().to_string(), lines)
    });
    assert_eq!(dispatching.await.unwrap(), ("zero".to_owned(), vec![1, 1, 0]));
}

#[tokio::test]
async fn a_registered_scheme_opens_and_cannot_replace_another() {
    let open = async |_: String| ferrybus::Memory::open("memory://");
    assert!(ferrybus::connect("mine://").await.unwrap_err().to_string().contains("unknown scheme"));
    ferrybus::register_scheme("Mine", open).unwrap();
    ferrybus::connect("MINE://").await.unwrap().ping().await.unwrap();
    for taken in ["mine", "memory", "my-scheme", ""] {
        let refusal = ferrybus::register_scheme(taken, open).unwrap_err();
        assert_eq!(refusal.kind(), ferrybus::ErrorKind::Config, "{taken}");
    }
}
