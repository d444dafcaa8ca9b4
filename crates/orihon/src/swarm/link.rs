//! A front's side of one session's stream.

use std::sync::mpsc::Sender;
use std::time::Duration;

use futures_util::AsyncReadExt;
use libp2p_stream::Control;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use super::directory::Known;
use super::frames::{self, Broken};
use super::node::{Command, Node, SESSIONS};
use super::wire::{self, Frame, Reply, Request};

/// Tells a worker that an idle session is not abandoned.
const PULSE: Duration = Duration::from_secs(2);
/// The directory notices a dead worker, and the chain one that is stuck.
const ENDLESS: Duration = Duration::from_secs(86_400 * 365);

/// A link's place in its chain, and its next reply or why there will be none.
pub type News = (usize, Result<Reply, String>);

/// Dropping it ends the session.
pub struct Link {
    pub worker: Known,
    session: (u64, u32),
    position: u64,
    outbox: UnboundedSender<Vec<u8>>,
}

impl Link {
    /// `session` includes the epoch.
    pub fn open(
        node: &Node,
        worker: Known,
        session: (u64, u32),
        (place, news): (usize, Sender<News>),
    ) -> Self {
        let ((outbox, frames), shared, mut known) =
            (unbounded_channel(), node.shared.clone(), worker.clone());
        node.runtime.spawn(async move {
            let tell = |reply| _ = news.send((place, Ok(reply)));
            let ended = tokio::select! {
                ended = converse(shared.control, known.peer, frames, tell) => ended,
                _ = known.alive.changed() => Err(Broken::Gone("it does not answer".into())),
            };
            if let Err(Broken::Malformed(_)) = ended {
                _ = shared.commands.send(Command::Disconnect(known.peer));
            }
            _ = ended.map_err(|broken| news.send((place, Err(broken.cause()))));
        });
        Self { worker, session, position: 0, outbox }
    }

    pub fn send(&mut self, request: Request) -> Result<(), String> {
        let (session, epoch) = self.session;
        let frame = wire::encode(&Frame { session, epoch, position: self.position, request })?;
        self.position += 1;
        // A stream that has ended says so among the news.
        _ = self.outbox.send(frame);
        Ok(())
    }
}

async fn converse(
    mut control: Control,
    peer: libp2p::PeerId,
    mut frames: UnboundedReceiver<Vec<u8>>,
    tell: impl Fn(Reply),
) -> Result<(), Broken> {
    let (mut incoming, mut outgoing) = frames::open(&mut control, peer, SESSIONS).await?.split();
    let listen = async {
        loop {
            frames::read(&mut incoming, ENDLESS).await?.into_iter().for_each(&tell);
        }
    };
    let speak = async {
        while let Some(frame) =
            timeout(PULSE, frames.recv()).await.unwrap_or_else(|_| Some(frames::EMPTY.into()))
        {
            frames::write(&mut outgoing, &frame, ENDLESS).await?;
        }
        Ok(())
    };
    tokio::select! { ended = listen => ended, ended = speak => ended }
}
