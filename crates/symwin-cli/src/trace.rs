//! `symwin trace`, and the files that it and `symwin run` write.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use symwin::{Error, Overview, Result, Timeline};
use symwin_hal::log::print;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write, in Chrome's trace format, which Perfetto opens
    #[arg(short, long, required_unless_present = "flight_recorder")]
    output: Option<PathBuf>,
    /// Write a dump of torch's flight recorder for each rank into this folder, for torchfrtrace
    #[arg(long, value_name = "FOLDER")]
    flight_recorder: Option<PathBuf>,
    /// Ask only the jobs that have a rank or a launcher with one of these process ids
    pids: Vec<u32>,
}

pub fn main(Arguments { output, flight_recorder, pids }: &Arguments) -> Result<()> {
    let timeline = Overview::timeline(pids);
    if timeline.ranks() == 0 {
        let which = if pids.is_empty() { "on this host".into() } else { format!("among {pids:?}") };
        return Err(Error::InvalidArgument(format!(
            "no process of yours {which} has a communicator and answers"
        )));
    }
    Outputs { timeline: output.as_deref(), dumps: flight_recorder.as_deref() }.write(&timeline)
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::os(format!("writing {}", path.display()), error)
}

/// Where the ranks' records go.
#[derive(Clone, Copy, Default)]
pub struct Outputs<'a> {
    pub timeline: Option<&'a Path>,
    pub dumps: Option<&'a Path>,
}

impl Outputs<'_> {
    pub fn are_wanted(self) -> bool {
        self.timeline.or(self.dumps).is_some()
    }

    /// Fails before a run if they could not be written after it. What the files have stays for now.
    pub fn check_writable(self) -> Result<()> {
        if let Some(path) = self.timeline {
            File::options().create(true).append(true).open(path).map_err(failed(path))?;
        }
        if let Some(folder) = self.dumps {
            let made = std::fs::create_dir_all(folder);
            made.and_then(|()| tempfile::tempfile_in(folder)).map_err(failed(folder))?;
        }
        Ok(())
    }

    pub fn write(self, timeline: &Timeline) -> Result<()> {
        if let Some(path) = self.timeline {
            File::create(path)
                .and_then(|file| timeline.write(BufWriter::new(file)))
                .map_err(failed(path))?;
            let (calls, ranks) = (timeline.calls(), timeline.ranks());
            print(format_args!("wrote {calls} calls of {ranks} ranks to {}", path.display()));
        }
        self.dumps.map_or(Ok(()), |folder| write_dumps(timeline, folder))
    }
}

fn write_dumps(timeline: &Timeline, folder: &Path) -> Result<()> {
    let dumps = timeline.flight_recorder()?;
    std::fs::create_dir_all(folder).map_err(failed(folder))?;
    for (rank, dump) in &dumps {
        let path = folder.join(format!("rank_{rank}"));
        let pickle = |mut file: BufWriter<File>| {
            serde_pickle::to_writer(&mut file, dump, Default::default())
                .map_err(io::Error::other)?;
            file.flush()
        };
        File::create(&path).map(BufWriter::new).and_then(pickle).map_err(failed(&path))?;
    }
    print(format_args!("wrote the dumps of {} ranks to {}", dumps.len(), folder.display()));
    Ok(())
}
