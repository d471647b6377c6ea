//! A flash sale. The shop reads its stock and then writes it, so orders that overlap sell the same item.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::load::{self, Ask};
use crate::shop::Shop;
use crate::{Result, start_seawall};

const BUYERS: u64 = 300;
const ITEMS: u32 = 100;
const LOCK: &str = r#"
    [[write]]
    path = "/products/{id}/orders"
    lock = "product:{id}"
"#;

pub async fn run(shop: &Shop) -> Result<()> {
    println!("\nFlash sale: {BUYERS} buyers want one of {ITEMS} items");
    sell(shop, "direct", shop.address).await?;
    let (_app, address) = start_seawall(shop, LOCK).await?;
    sell(shop, "seawall, with a lock", address).await
}

async fn sell(shop: &Shop, through: &str, address: SocketAddr) -> Result<()> {
    shop.restock(ITEMS);
    let (order, began) = (|_| Ask::post("/products/1/orders".into(), &[201, 409]), Instant::now());
    load::send(address, order, BUYERS, Duration::ZERO, Duration::MAX).await?;
    println!("  {through}: {} sold in {:.1?}", shop.sold(), began.elapsed());
    Ok(())
}
