//! Defaults that follow what the container may use. Each is read once, so that a reload finds no change in them.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::LazyLock;

const MAX_DEFAULT_WORKERS: usize = 4;
const DEFAULT_MEMORY: usize = 128 << 20;

pub fn workers() -> usize {
    static CPUS: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    MAX_DEFAULT_WORKERS.min(*CPUS)
}

pub fn memory() -> usize {
    static MEMORY: LazyLock<usize> = LazyLock::new(|| {
        memory_under(Path::new("/sys/fs/cgroup"), &read_to_string("/proc/self/cgroup").unwrap_or_default())
    });
    *MEMORY
}

/// The limit may be on the process's own cgroup, as under systemd, or on any above it.
fn memory_under(mount: &Path, memberships: &str) -> usize {
    let files = memberships.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some((mount.to_owned(), group, "memory.max")),
        [_, "memory", group] => Some((mount.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let files = files.flat_map(|(root, group, name)| {
        Path::new(group.trim_start_matches('/')).ancestors().map(move |group| root.join(group).join(name))
    });
    let limits = files.filter_map(|file| read_to_string(file).ok()?.trim().parse::<usize>().ok());
    limits.map(|limit| limit / 2).fold(DEFAULT_MEMORY, usize::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_with(memberships: &str, files: &[(&str, &str)]) -> usize {
        let mount = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let file = mount.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, content).unwrap();
        }
        memory_under(mount.path(), memberships) >> 20
    }

    #[test]
    fn memory_is_half_the_tightest_limit_at_most() {
        assert_eq!(memory_with("", &[]), 128);
        assert_eq!(memory_with("0::/\n", &[("memory.max", "max\n")]), 128);
        assert_eq!(memory_with("0::/\n", &[("memory.max", "1073741824\n")]), 128);
        assert_eq!(memory_with("0::/\n", &[("memory.max", "67108864\n")]), 32);
        assert_eq!(memory_with("0::/a/b\n", &[("a/memory.max", "67108864\n"), ("a/b/memory.max", "max\n")]), 32);
        assert_eq!(memory_with("3:cpu:/\n2:memory:/docker/1\n", &[("memory/memory.limit_in_bytes", "67108864")]), 32);
    }
}
