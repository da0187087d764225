/** @file
  Install the ACPI tables that a measured loader left in private memory.

  They lie one after another, and a length of zero ends them.

  SPDX-License-Identifier: BSD-2-Clause-Patent
**/

#include <IndustryStandard/Acpi.h>
#include <Library/PcdLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <Protocol/AcpiTable.h>

EFI_STATUS
EFIAPI
LoaderAcpiEntryPoint (
  IN EFI_HANDLE        ImageHandle,
  IN EFI_SYSTEM_TABLE  *SystemTable
  )
{
  EFI_ACPI_TABLE_PROTOCOL  *Acpi;
  EFI_ACPI_COMMON_HEADER   *Table;
  EFI_STATUS               Status;
  UINTN                    Key;

  Status = gBS->LocateProtocol (&gEfiAcpiTableProtocolGuid, NULL, (VOID **)&Acpi);
  Table  = (VOID *)(UINTN)FixedPcdGet32 (PcdLoaderAcpiBase);
  while (!EFI_ERROR (Status) && Table->Length != 0) {
    Status = Acpi->InstallAcpiTable (Acpi, Table, Table->Length, &Key);
    Table  = (VOID *)((UINT8 *)Table + Table->Length);
  }

  return Status;
}
