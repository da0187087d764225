/*
 * `unqlite FILE write` fills a database; `unqlite FILE read` sums it up and runs a Jx9 script.
 * `unqlite FILE COUNT` inserts so many random records, for the benchmarks.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "unqlite.h"

#define RECORDS 3000
#define CHECK(call) ((call) == UNQLITE_OK ? (void)0 : (puts("failed: " #call), exit(1)))

static const char script[] =
	"db_create('squares');"
	"for ($i = 0; $i < 50; $i++) db_store('squares', {n: $i, square: $i * $i});"
	"print db_total_records('squares'), ' ', db_fetch_by_id('squares', 49).square, \"\\n\";";

static void fill(unqlite *database)
{
	char key[16];

	for (int i = 0; i < RECORDS; i++) {
		sprintf(key, "key %d", i);
		CHECK(unqlite_kv_store_fmt(database, key, -1, "%*d", i % 700 + 1, i));
	}
	CHECK(unqlite_commit(database));
	for (int i = 0; i < RECORDS; i += 3) {
		sprintf(key, "key %d", i);
		CHECK(unqlite_kv_delete(database, key, -1));
	}
	CHECK(unqlite_commit(database));
	CHECK(unqlite_kv_store(database, "undone", -1, "x", 1));
	CHECK(unqlite_rollback(database));
}

static void insert(unqlite *database, int count)
{
	char key[11], data[32] = "";

	while (count--) {
		CHECK(unqlite_util_random_string(database, key, sizeof(key)));
		CHECK(unqlite_kv_store(database, key, sizeof(key), data, sizeof(data)));
	}
}

static int add(const void *data, unsigned size, void *sum)
{
	for (unsigned i = 0; i < size; i++)
		*(unsigned long *)sum += ((const unsigned char *)data)[i] * (i + 1);
	return UNQLITE_OK;
}

static int print(const void *data, unsigned size, void *stream)
{
	return fwrite(data, 1, size, stream) == size ? UNQLITE_OK : UNQLITE_ABORT;
}

static void summarise(unqlite *database)
{
	unsigned long count = 0, sum = 0;
	unqlite_kv_cursor *cursor;
	unqlite_vm *vm;

	CHECK(unqlite_kv_cursor_init(database, &cursor));
	for (unqlite_kv_cursor_first_entry(cursor); unqlite_kv_cursor_valid_entry(cursor);
	     unqlite_kv_cursor_next_entry(cursor), count++)
		CHECK(unqlite_kv_cursor_data_callback(cursor, add, &sum));
	CHECK(unqlite_kv_cursor_release(database, cursor));
	printf("%lu records, sum %lu\n", count, sum);

	CHECK(unqlite_compile(database, script, -1, &vm));
	CHECK(unqlite_vm_config(vm, UNQLITE_VM_CONFIG_OUTPUT, print, stdout));
	CHECK(unqlite_vm_exec(vm));
	CHECK(unqlite_vm_release(vm));
}

int main(int count, char **arguments)
{
	unqlite *database;

	if (count != 3)
		return 2;
	CHECK(unqlite_open(&database, arguments[1], UNQLITE_OPEN_CREATE));
	if (atoi(arguments[2]))
		insert(database, atoi(arguments[2]));
	else
		(strcmp(arguments[2], "write") == 0 ? fill : summarise)(database);
	CHECK(unqlite_close(database));
	return 0;
}
