use core::ops::Range;

/// What a module depends on in the running kernel. Take it while Linux is still honest.
#[derive(Clone, Debug)]
pub struct Kernel<'a> {
    /// Without its NUL.
    pub vermagic: &'a [u8],
    /// `sizeof(struct module)`.
    pub module_struct_size: usize,
    pub format: Format<'a>,
    /// `boot_cpu_data.x86_capability`, with the words for bugs.
    pub features: &'a [u32],
    /// Where functions jump to return, or `None` if a plain RET will do.
    pub return_thunk: Option<u64>,
    pub module_area: Range<u64>,
    /// The values that the addresses of a module's per-CPU variables may have.
    pub per_cpu_area: Range<u64>,
}

impl Kernel<'_> {
    /// `None` if the kernel knows no feature by that number.
    pub(crate) fn has_feature(&self, number: u16) -> Option<bool> {
        let word = self.features.get(usize::from(number / 32))?;
        Some(word >> (number % 32) & 1 != 0)
    }
}

/// How the kernel lays a module out. [`veil_abi::kci::KciKernel`] explains each field.
#[derive(Clone, Copy, Debug)]
pub struct Format<'a> {
    pub entry_sizes: [u32; 4],
    pub unloaded_sections: &'a [u8],
    pub sealed_sections: &'a [u8],
}

impl Format<'_> {
    /// For checks without a VM. No kernel's entries may be smaller than these.
    pub const LINUX_6_12: Self = Self {
        entry_sizes: [14, 12, 16, 8],
        unloaded_sections: b".modinfo\0__versions\0",
        sealed_sections: b".data..ro_after_init\0__jump_table\0",
    };

    pub fn has_room_for_all_fields(&self) -> bool {
        let mut sizes = self.entry_sizes.iter().zip(Self::LINUX_6_12.entry_sizes);
        sizes.all(|(&size, least)| size >= least)
    }
}
