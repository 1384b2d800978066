//! Calling a handler with no consumer.

use ferrybus::testkit::TestBus;
use ferrybus::{Context, HandlerResult};

use crate::{Cancelled, JOBS, Queued};

async fn cancel(Queued(number): Queued, cx: Context<u32>) -> HandlerResult {
    let extra = cx.extension::<u32>().ok_or("no extension")?;
    let tenant: u32 = cx.message().headers().get_str("tenant").ok_or("no header")?.parse()?;
    cx.publish(&Cancelled(number + cx.state() + extra + tenant + cx.attempt())).await?;
    drop(cx.publish(&Queued(0)));
    Ok(())
}

#[tokio::test]
async fn a_test_makes_a_context_and_sees_what_was_published() {
    let test = TestBus::new();
    test.assert_nothing_published().await;
    let cx = test.context(&Queued(0)).attempt(2).extension(300_u32).header("tenant", "4000");
    let cx = cx.with_state(10);
    cancel(Queued(50_000), cx.clone()).await.unwrap();
    assert!(matches!(test.published().await[..], [Cancelled(54_312)]));
    assert!(matches!(test.published().await[..], [Queued(0)]));
    assert_eq!(test.messages(&JOBS).await[0].causation_id().unwrap(), cx.message().id().unwrap());
}

#[tokio::test]
#[should_panic(expected = "these were published")]
async fn a_publish_that_was_not_awaited_is_noticed() {
    let test = TestBus::new();
    drop(test.bus().publish(&Queued(1)));
    test.assert_nothing_published().await;
}
