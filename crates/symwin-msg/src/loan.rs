//! Buffers on loan to UCX, which a cancelled call must not free.

use symwin_hal::Result;

use crate::engine::{Engine, Keep, Sent, Topic};
use crate::progress::Shared;

/// Holds buffers while UCX may touch them. If it is dropped, `abandon` hands them to the engine.
pub(crate) struct Loan<'a, B: Send + Sync + 'static, F: FnOnce(&mut Engine, Keep)> {
    shared: &'a Shared,
    lent: Option<(B, F)>,
}

impl<'a, B: Send + Sync + 'static, F: FnOnce(&mut Engine, Keep)> Loan<'a, B, F> {
    pub fn new(shared: &'a Shared, buffers: B, abandon: F) -> Self {
        Self { shared, lent: Some((buffers, abandon)) }
    }

    /// Takes the buffers back, once the engine has said that UCX is done with them.
    pub fn end(mut self) -> B {
        self.lent.take().expect("a loan ends once").0
    }
}

impl<B: Send + Sync + 'static, F: FnOnce(&mut Engine, Keep)> Drop for Loan<'_, B, F> {
    fn drop(&mut self) {
        if let Some((buffers, abandon)) = self.lent.take() {
            self.shared.hand_over(|engine| abandon(engine, Box::new(buffers)));
        }
    }
}

/// Sees through a send that `start` begins on memory which `buffers` keeps alive.
pub(crate) async fn send<B: Send + Sync + 'static>(
    shared: &Shared,
    buffers: B,
    start: impl FnOnce(&mut Engine) -> Result<Sent>,
) -> Result<B> {
    let sent = {
        let mut engine = shared.lock()?;
        let sent = start(&mut engine)?;
        if engine.left_at_once(sent) {
            return Ok(buffers);
        }
        sent
    };
    let Sent { link, transfer, nbytes, .. } = sent;
    let loan = Loan::new(shared, buffers, |engine, buffers| engine.abandon_send(sent, buffers));
    let left = shared.until(link, transfer, |engine| engine.poll_transfer(link, transfer));
    let left = left.moving(nbytes).await;
    let buffers = loan.end();
    left?;
    shared.until(link, Topic::CREDIT, |engine| engine.poll_credit(sent)).await?;
    Ok(buffers)
}

/// Sees through a put, get or flush on memory which `buffer` keeps alive.
pub(crate) async fn access<B: Send + Sync + 'static>(
    shared: &Shared,
    link: u32,
    buffer: B,
    start: impl FnOnce(&mut Engine) -> Result<u64>,
) -> Result<B> {
    let transfer = start(&mut *shared.lock()?)?;
    let loan = Loan::new(shared, buffer, |engine, buffer| engine.abandon(transfer, buffer));
    let done = shared.until(link, transfer, |engine| engine.poll_transfer(link, transfer)).await;
    let buffer = loan.end();
    done.map(|()| buffer)
}
