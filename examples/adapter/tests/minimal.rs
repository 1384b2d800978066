use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrybus::adapter::*;
use ferrybus::{Message, Result, Topic};

/// Its broker is one list in the process.
#[derive(Clone, Default)]
struct Toy(Arc<Mutex<VecDeque<Message>>>);

#[async_trait]
impl Adapter for Toy {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new("toy")
    }

    async fn sender(&self, _: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(self.clone()))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        request.monitor.signal(Signal::Ready);
        Ok(Box::new(ToySubscription(self.clone(), request.monitor.lease())))
    }
}

#[async_trait]
impl Sender for Toy {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        self.0.lock().unwrap().extend(batch.iter().cloned());
        vec![Ok(()); batch.len()]
    }
}

struct ToySubscription(Toy, Lease);

#[async_trait]
impl Subscription for ToySubscription {
    async fn receive(&self, _: Demand) -> Result<Vec<Delivery>> {
        loop {
            if let Some(message) = self.0.0.lock().unwrap().pop_front() {
                return Ok(vec![Delivery::new(Receipt::new(0, 0), self.1.clone(), 0, message)]);
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        vec![Ok(()); batch.len()]
    }
}

fn main() -> std::process::ExitCode {
    let open = async |_url| Ok(Toy::default());
    let target = ferrybus_contract_tests::Target::new("toy", "toy://", open);
    ferrybus_contract_tests::run(target.patience(Duration::from_secs(2)))
}
