use core::ops::Range;

/// What a module depends on in the running kernel. Take it while Linux is still honest.
#[derive(Clone, Debug)]
pub struct Kernel<'a> {
    /// Without its NUL.
    pub vermagic: &'a [u8],
    /// `sizeof(struct module)`.
    pub module_struct_size: usize,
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
