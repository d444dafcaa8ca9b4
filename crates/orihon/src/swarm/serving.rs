//! A worker's side of its streams.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{AsyncReadExt, StreamExt};
use libp2p::Stream;
use tokio::sync::{mpsc, oneshot};

use super::frames::{self, Broken};
use super::host::{Order, Orders};
use super::node::{CARDS, Command, SESSIONS, Shared};
use super::wire::{self, Reply};
use crate::lock::lock;

/// A front that has been silent for this long has abandoned its session.
const EXPIRY: Duration = Duration::from_secs(20);
/// More frames than a front ever has in flight. Beyond them it is made to wait.
const MAX_QUEUED: usize = 32;

pub fn accept(shared: &Shared, orders: Orders) {
    for protocol in [CARDS, SESSIONS] {
        let (mut shared, orders, is_cards) = (shared.clone(), orders.clone(), protocol == CARDS);
        let mut callers = shared.control.accept(protocol).expect("each is accepted once");
        tokio::spawn(async move {
            while let Some((peer, mut stream)) = callers.next().await {
                let (shared, orders) = (shared.clone(), orders.clone());
                tokio::spawn(async move {
                    let served = match frames::write(&mut stream, frames::EMPTY, EXPIRY).await {
                        Ok(()) if is_cards => cards(stream, &shared, &orders).await,
                        Ok(()) => session(stream, &orders).await,
                        broken => broken,
                    };
                    if let Err(Broken::Malformed(cause)) = served {
                        tracing::warn!("closing a connection: {cause}");
                        _ = shared.commands.send(Command::Disconnect(peer));
                    }
                });
            }
        });
    }
}

async fn cards(mut stream: Stream, shared: &Shared, orders: &Orders) -> Result<(), Broken> {
    loop {
        frames::read::<()>(&mut stream, EXPIRY).await?;
        let card = lock(&shared.card).clone().and_then(|mut card| {
            card.offer.iter_mut().for_each(|offer| offer.free_tokens = orders.free_tokens());
            wire::encode(&card).ok()
        });
        frames::write(&mut stream, card.as_deref().unwrap_or(frames::EMPTY), EXPIRY).await?;
    }
}

async fn session(stream: Stream, orders: &Orders) -> Result<(), Broken> {
    static STREAMS: AtomicU64 = AtomicU64::new(0);
    let (key, (mut incoming, mut outgoing)) =
        (STREAMS.fetch_add(1, Ordering::Relaxed), stream.split());
    let (queue, mut replies) = mpsc::channel(MAX_QUEUED);
    let listen = async {
        loop {
            if let Some(frame) = frames::read(&mut incoming, EXPIRY).await? {
                let (reply, answer) = oneshot::channel();
                _ = queue.send(answer).await;
                orders.send(Order::Frame(key, frame, reply));
            }
        }
    };
    let answer = async {
        while let Some(Ok(reply)) =
            futures_util::future::OptionFuture::from(replies.recv().await).await
        {
            let frame = wire::encode(&reply).or_else(|cause| wire::encode(&Reply::Failed(cause)));
            frames::write(&mut outgoing, &frame.map_err(Broken::Gone)?, EXPIRY).await?;
        }
        Ok(())
    };
    let ended = tokio::select! { ended = listen => ended, ended = answer => ended };
    orders.send(Order::Close(key));
    ended
}
