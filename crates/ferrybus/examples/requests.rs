//! `requests URL` answers requests for prices, and `requests URL ARTICLE` asks for one.

use ferrybus::format::TypeFrom;
use ferrybus::{Answer, Context, IntegrationEvent, Request, RequestError, Topic};
use serde::{Deserialize, Serialize};

/// With this format, a plain client's request needs no header for its type.
const PRICES: Topic = Topic::unordered("prices").with_format(&TypeFrom::Always("price.quote"));

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "price.quote", topic = PRICES)]
struct Quote {
    article: String,
}

#[derive(Serialize, Deserialize)]
struct Price {
    cents: u32,
}

impl Request for Quote {
    type Reply = Price;
    type Error = String;
}

async fn quote(Quote { article }: Quote, _: Context) -> Answer<Quote> {
    Ok(match &*article {
        "teapot" => Ok(Price { cents: 1495 }),
        _ => Err("no such article".into()),
    })
}

#[tokio::main]
async fn main() -> Result<(), ferrybus::BoxError> {
    let mut arguments = std::env::args().skip(1);
    let bus = ferrybus::connect(&arguments.next().ok_or("usage: requests URL [ARTICLE]")?).await?;
    let Some(article) = arguments.next() else {
        let pricing = bus.consumer("pricing").on_request(quote).start().await?;
        println!("ready");
        tokio::signal::ctrl_c().await?;
        return Ok(pricing.stop().await?);
    };
    match bus.request(&Quote { article }).await {
        Ok(price) => println!("{} cents", price.cents),
        Err(RequestError::Refused(reason)) => println!("refused: {reason}"),
        Err(error) => return Err(error.into()),
    }
    bus.close().await;
    Ok(())
}
