//! The settings of dispatch and combine, the layout of a batch's slot, and what ranks compare.

mod layout;
mod settings;
mod tag;

pub(crate) use self::layout::{Arrangement, MAX_IN_FLIGHT, MoePlan, SlotLayout};
pub use self::settings::{Layout, ScaleFormat, Settings};
pub(crate) use self::tag::{MoeTag, StepWord};
