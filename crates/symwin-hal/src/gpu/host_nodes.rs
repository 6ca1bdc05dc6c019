//! Making the host functions that a library adds to a graph depend on a condition.
//!
//! A graph outlives the object that its host functions serve, and the driver has no way to disable
//! such a node. So each gets a wrapper, which the graph owns.

use std::collections::HashSet;
use std::ffi::c_void;
use std::ptr::null_mut;

use super::device::Current;
use super::driver::call;
use super::stream::Stream;
use super::sys::*;
use crate::Result;

/// The nodes that a graph had at one moment of its capture.
pub struct GraphSnapshot {
    graph: Handle,
    nodes: Vec<Handle>,
}

struct Guarded<F> {
    original: CUDA_HOST_NODE_PARAMS,
    condition: F,
}

type HostFunction = unsafe extern "C" fn(*mut c_void);

impl<F: Fn() -> bool> Guarded<F> {
    unsafe extern "C" fn run(this: *mut c_void) {
        // SAFETY: the graph keeps its wrapper alive, and the original pair came from the driver.
        unsafe {
            let Self { original, condition } = &*this.cast::<Self>();
            if condition() {
                std::mem::transmute::<usize, HostFunction>(original.r#fn)(original.userData as _);
            }
        }
    }
}

fn nodes_of(current: &Current, graph: Handle) -> Result<Vec<Handle>> {
    let (driver, mut count) = (current.gpu.driver, 0);
    // SAFETY: the outputs are locals, and the list has room for `count` nodes.
    unsafe {
        call!(driver, cuGraphGetNodes(graph, null_mut(), &raw mut count))?;
        let mut nodes = vec![0; count];
        if count > 0 {
            call!(driver, cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count))?;
        }
        Ok(nodes)
    }
}

impl GraphSnapshot {
    /// `None` unless `stream` is capturing.
    pub fn take(current: &Current, stream: Stream) -> Result<Option<Self>> {
        if current.capture_id(stream)?.is_none() {
            return Ok(None);
        }
        let (graph, _) = current.capture_end(stream)?;
        Ok(Some(Self { graph, nodes: nodes_of(current, graph)? }))
    }

    /// Makes each host function that has been added since run only while `condition` holds. That is
    /// called and dropped on the driver's thread, where it may neither block nor call the driver.
    ///
    /// # Safety
    /// The capture has not ended, and no other thread is adding to it.
    pub unsafe fn guard_new_host_nodes<F>(self, current: &Current, condition: F) -> Result<()>
    where
        F: Fn() -> bool + Clone + Send + Sync + 'static,
    {
        let (driver, nodes) = (current.gpu.driver, nodes_of(current, self.graph)?);
        // Drivers list nodes in the order of their creation, which saves time but is not promised.
        let common = nodes.iter().zip(&self.nodes).take_while(|(new, old)| new == old).count();
        let old = HashSet::<_>::from_iter(&self.nodes[common..]);
        for &node in nodes[common..].iter().filter(|node| !old.contains(node)) {
            // SAFETY: the node is in a live graph, which takes over the wrapper before it can run it.
            unsafe {
                let mut kind = 0;
                call!(driver, cuGraphNodeGetType(node, &raw mut kind))?;
                if kind != CU_GRAPH_NODE_TYPE_HOST {
                    continue;
                }
                let mut original = CUDA_HOST_NODE_PARAMS::default();
                call!(driver, cuGraphHostNodeGetParams(node, &raw mut original))?;
                let data =
                    Box::into_raw(Box::new(Guarded { original, condition: condition.clone() }));
                current.give_to_graph(self.graph, data)?;
                let run = Guarded::<F>::run as HostFunction;
                let guarded = CUDA_HOST_NODE_PARAMS { r#fn: run as _, userData: data as _ };
                call!(driver, cuGraphHostNodeSetParams(node, &raw const guarded))?;
            }
        }
        Ok(())
    }
}
