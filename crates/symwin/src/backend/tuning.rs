//! The switch-over sizes that `symwin tune` keeps in the cache. There is a file for each model of
//! device and number of ranks, since machines may share a cache.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use symwin_hal::gpu::{Driver, jit};

use crate::base::{Device, Error, Result, invalid};
use crate::engine::Backend;
use crate::plan::{TunedSizes, Tuning};

/// What one file holds: a tuning for each interconnect, by its name.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SavedTunings(BTreeMap<String, Tuning>);

/// Linux names the model near the top, and takes long to give the rest.
fn processor() -> Option<String> {
    let lines = BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?).lines();
    let names = |line: &String| line.starts_with("model name") || line.starts_with("CPU part");
    let line = lines.map_while(std::io::Result::ok).take(16).find(names)?;
    Some(line.split_once(':')?.1.into())
}

fn file(folder: &Path, device: Device, ranks: usize) -> Result<PathBuf> {
    let model = match device.ordinal() {
        Some(ordinal) => Driver::get()?.properties(ordinal)?.name,
        None => processor().unwrap_or_else(|| "cpu".into()),
    };
    let words = model.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    Ok(folder.join(format!("{}-{ranks}-ranks.json", Vec::from_iter(words).join("-"))))
}

fn folder() -> Option<PathBuf> {
    Some(jit::cache_folder()?.join("tuning"))
}

impl SavedTunings {
    /// A file that cannot be read costs only speed, so it gets a warning.
    pub fn load(device: Device, ranks: usize) -> Result<Self> {
        let Some(folder) = folder().filter(|folder| folder.is_dir()) else {
            return Ok(Self::default());
        };
        let path = file(&folder, device, ranks)?;
        let read = std::fs::read(&path).and_then(|text| Ok(serde_json::from_slice(&text)?));
        let read =
            read.inspect(|_| symwin_hal::log!(DEBUG, "tuned sizes are in {}", path.display()));
        Ok(read.unwrap_or_else(|error| {
            if error.kind() != ErrorKind::NotFound {
                let path = path.display();
                symwin_hal::log!(
                    WARN,
                    "{path} is ignored: {error}. Run `symwin tune`, or delete it"
                );
            }
            Self::default()
        }))
    }

    /// Adds `tuning` to the file that suits `backend`, and gives its path.
    pub fn save(backend: &dyn Backend, device: Device, tuning: Tuning) -> Result<PathBuf> {
        let topology = backend.local_topology();
        let folder = folder().ok_or_else(|| invalid!("there is no cache: set SYMWIN_CACHE"))?;
        let (path, mut saved) =
            (file(&folder, device, topology.ranks)?, Self::load(device, topology.ranks)?);
        saved.0.entry(topology.link.name().into()).or_default().extend(tuning);
        let text = serde_json::to_vec_pretty(&saved).map_err(Into::into);
        let written = text.and_then(|text| jit::publish(&path, &text));
        written.map_err(|error| Error::os(format!("writing {}", path.display()), error))?;
        Ok(path)
    }

    pub fn apply(&self, backend: &mut dyn Backend) {
        if let Some(tuning) = self.0.get(backend.local_topology().link.name()) {
            use_tuning(backend, tuning);
        }
    }
}

/// Every rank must be given the same, between the same two calls.
pub(crate) fn use_tuning(backend: &mut dyn Backend, tuning: &Tuning) {
    // A topology is copied for each call, so it only points to its table. Equal ones are shared.
    static ALL: Mutex<Vec<&'static TunedSizes>> = Mutex::new(Vec::new());
    let (sizes, mut all) = (backend.local_topology().fit(tuning), ALL.lock());
    let known = all.iter().position(|known| **known == sizes).unwrap_or_else(|| {
        all.push(Box::leak(Box::new(sizes)));
        all.len() - 1
    });
    backend.set_tuned_sizes(all[known]);
}
