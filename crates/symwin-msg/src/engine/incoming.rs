//! Putting packets in order, and acting on each.

use super::letter::Letter;
use super::link::Long;
use super::{Engine, Topic};
use crate::Memory;
use crate::ucx::Payload;
use crate::wire::{Header, Hello, Kind, Layout, Parsed, RawHeader, long};

impl Engine {
    pub(super) fn arrived(&mut self, raw: &RawHeader, payload: Payload) {
        let Ok(header) = Header::decode(raw) else {
            log!(self, warn, "ignored a packet that is not symwin's: {raw:02x?}");
            return self.discard_payload(payload);
        };
        let id = match (header.link, header.kind, &payload) {
            (0, Kind::Hello, Payload::Here(body)) => self.link_of_first_hello(body).unwrap_or(0),
            (id, ..) => id,
        };
        let mut next = Some((header, payload));
        while let Some((header, payload)) = next {
            let Some(link) = self.links.get_mut(&id).filter(|link| link.up) else {
                return self.discard_payload(payload);
            };
            link.heard = true;
            if header.sequence != link.next_in {
                let twin = link.early.insert(header.sequence, (header, payload));
                return twin.into_iter().for_each(|(_, payload)| self.discard_payload(payload));
            }
            link.next_in.advance();
            if let Err(why) = self.act_on(id, header, payload) {
                let error = self.loss(id, why);
                log!(self, warn, "{error}");
                return self.break_off(id, error);
            }
            next = self.links.get_mut(&id).and_then(|link| link.early.remove(&link.next_in));
        }
    }

    fn act_on(&mut self, id: u32, header: Header, payload: Payload) -> Parsed<()> {
        let limits = self.limits;
        let link = self.link(id).map_err(|error| error.to_string())?;
        let Header { kind, word, .. } = header;
        let in_turn = (kind == Kind::Hello) == link.peer.is_none()
            && (kind == Kind::Part) == link.assembling.is_some()
            && (kind == Kind::Piece) == link.long.is_some();
        let due = link.assembling.as_ref().and_then(Letter::next_part_len);
        let body = match (kind, payload) {
            (Kind::Single, payload) if in_turn => {
                if let Err(why) = limits.admit(1, payload.len()) {
                    self.discard_payload(payload);
                    return Err(why);
                }
                self.file_single(id, header, payload);
                return Ok(());
            }
            (Kind::Part, payload) if due == Some(payload.len()) => {
                link.assembling.as_mut().expect("a part is due").announce(payload);
                self.file_if_whole(id);
                return Ok(());
            }
            (_, Payload::Here(body)) if in_turn => body,
            (_, payload) => {
                self.discard_payload(payload);
                return Err(format!("a {kind:?} packet came out of turn"));
            }
        };
        match kind {
            Kind::Hello => self.met(id, Hello::decode(&body)?)?,
            Kind::Envelope => {
                link.assembling = Some(Letter::new(id, header, Layout::decode(&body, &limits)?));
                self.file_if_whole(id);
            }
            Kind::Single | Kind::Part => return Err("a part has the wrong length".into()),
            Kind::Long => {
                let len = long::decode_length(&body)?;
                limits.admit(1, len)?;
                link.long = Some(Long::new(Header { memory: Memory::Host, ..header }, len));
            }
            Kind::Piece => {
                let fits = |long: &&mut Long| body.len() <= long.len - long.bytes.len();
                let long = link.long.as_mut().filter(fits).ok_or("a piece is too long")?;
                long.bytes.extend_from_slice(&body);
                if let Some(whole) = link.long.take_if(|long| long.bytes.len() == long.len) {
                    self.file_single(id, whole.header, Payload::Here(whole.bytes));
                }
            }
            Kind::Bytes => self.stream_grew(id, &body),
            Kind::Credit => {
                link.credit.read_by_peer = link.credit.read_by_peer.saturating_add(word);
                self.sleepers.wake(id, Topic::CREDIT);
            }
            Kind::Hurry if link.parting.asked_here => {}
            Kind::Hurry => {
                let named =
                    |letter: &Letter| letter.link == id && u64::from(letter.sequence.0) == word;
                self.letters_where(named).into_iter().for_each(|letter| self.take_in(letter));
            }
            Kind::Ping => {}
            Kind::Goodbye => self.heard_goodbye(id),
            Kind::Attach => self.answer_attach(id, word, &body)?,
            Kind::Attached => self.attached(id, word, &body)?,
            Kind::Detach => self.unpin(id, word),
        }
        Ok(())
    }

    fn file_if_whole(&mut self, id: u32) {
        let whole = |letter: &mut Letter| letter.next_part_len().is_none();
        if let Some(letter) = self.links.get_mut(&id).and_then(|l| l.assembling.take_if(whole)) {
            self.file(letter);
        }
    }

    pub(super) fn discard_payload(&mut self, payload: Payload) {
        if let (Payload::Offered(offer), Some(ucx)) = (payload, &mut self.ucx) {
            ucx.decline(offer);
        }
    }

    /// Notes that `cost` has been read. The peer is told once that adds up to something.
    pub(super) fn repay(&mut self, id: u32, cost: u64) {
        let enough = self.limits.max_unread_bytes as u64 / 4;
        let Ok(link) = self.link(id) else { return };
        link.credit.owed += cost;
        if link.credit.owed > enough && link.ended.is_none() {
            let owed = std::mem::take(&mut link.credit.owed);
            self.tell(id, Kind::Credit, owed);
        }
    }
}
