//! The kci service's part of the C headers.

use veil_abi::kci;

use super::writer::{Header, constants, structure};

pub fn header() -> Header {
    let mut header = Header::new("veil_kci");
    constants!(header, "VEIL_", kci:
        KCI_MAX_FILE_SIZE, KCI_STEP_PAGES, KCI_CATALOG_ITEM_SIZE, KCI_MAX_PATCHES,
        KCI_LOCK, KCI_CHECK, KCI_LINK, KCI_END_INIT, KCI_RELEASE, KCI_PATCH,
        KCI_INCOMPLETE, KCI_DONE, KCI_REFUSED,
        KCI_ITEM_FUNCTION, KCI_ITEM_EXPORT, KCI_ITEM_JUMP_LABEL, KCI_ITEM_CALL, KCI_ITEM_TAIL_CALL,
        KCI_PATCH_ARM, KCI_PATCH_FILL, KCI_PATCH_FINISH,
    );
    structure!(header, "veil_kci_progress", kci::KciProgress:
        state, module, frames_taken, error, length, catalog_pages, message,
    );
    structure!(header, "veil_kci_kernel", kci::KciKernel:
        text, module_area_start, module_area_end, per_cpu_start, per_cpu_end, return_thunk,
        return_zero, text_pages, trampoline_pages, read_only_pages, catalog_pages, items,
        module_struct_size, module_format, entry_sizes, unloaded_sections, sealed_sections,
        features, vermagic,
    );
    structure!(header, "veil_kci_item", kci::KciItem: kind, detail, address, value);
    structure!(header, "veil_kci_placement", kci::KciPlacement:
        bases, sizes, per_cpu, sites, sections,
    );
    structure!(header, "veil_kci_patch", kci::KciPatch: address, target);
    header
}
