/* A plugin for qemu-aarch64 7.2. At each getppid() of the guest, it prints how many instructions
 * have run so far. Distributions ship no header for plugins, hence the declarations. */
#include <stdint.h>
#include <stdio.h>

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t));
void qemu_plugin_register_vcpu_tb_exec_inline(void *, int, uint64_t *, uint64_t);
size_t qemu_plugin_tb_n_insns(void *);

#define INLINE_ADD 0
#define SYS_GETPPID 173

int qemu_plugin_version = 1;
static uint64_t total;

static void translated(uint64_t plugin, void *code) {
    qemu_plugin_register_vcpu_tb_exec_inline(code, INLINE_ADD, &total, qemu_plugin_tb_n_insns(code));
}

static void called(uint64_t plugin, unsigned core, int64_t call) {
    if (call == SYS_GETPPID) {
        printf("%ju\n", (uintmax_t)total);
        fflush(stdout);
    }
}

int qemu_plugin_install(uint64_t plugin) {
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, translated);
    qemu_plugin_register_vcpu_syscall_cb(plugin, called);
    return 0;
}
