/* A PKCS#11 module that passes every call to SHIM_MODULE, and stages what SoftHSM cannot.
 *
 * Each login adds a byte to SHIM_FOLDER/logins. Other behaviours are on while their file exists there:
 *   overwritten  writes its own IV over the caller's zeros      crash      aborts in C_DecryptInit
 *   appended     takes an empty IV, and appends a 16-byte one   no-ecb     forbids AES-ECB
 *   final-try    reports that one wrong PIN would lock the token
 *   no-licence   fails to start with a vendor's code, and gives the reason on standard error
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

typedef unsigned long U;
typedef U (*Call)();
typedef struct { U version; Call call[68]; } Table;
typedef struct { U type; void *parameter; U length; } Mechanism;
typedef struct { unsigned char *iv; U iv_length, iv_bits; void *aad; U aad_length, tag_bits; } Gcm;

enum { INITIALIZE = 0, GET_TOKEN_INFO = 6, LOGIN = 18, ENCRYPT_INIT = 29, ENCRYPT = 30, DECRYPT_INIT = 33 };
enum { AES_ECB = 0x1081, AES_GCM = 0x1087, MECHANISM_INVALID = 0x70, PARAMETER_INVALID = 0x71 };
enum { FLAGS_OFFSET = 96, USER_PIN_FINAL_TRY = 0x20000 };

static Table *real, ours;
static unsigned char iv[16];
static int appending;

static const char *file(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("SHIM_FOLDER"), name);
    return path;
}

static int on(const char *name) { return access(file(name), F_OK) == 0; }

static U initialize(void *arguments) {
    if (!on("no-licence")) return real->call[INITIALIZE](arguments);
    fprintf(stderr, "the licence has run out\n");
    return 0x80000001;
}

static U get_token_info(U slot, char *info) {
    U result = real->call[GET_TOKEN_INFO](slot, info);
    if (on("final-try")) *(U *)(info + FLAGS_OFFSET) |= USER_PIN_FINAL_TRY;
    return result;
}

static U login(U session, U user, char *pin, U length) {
    FILE *count = fopen(file("logins"), "a");
    fputc('.', count);
    fclose(count);
    fprintf(stderr, "a chatty module prints the PIN: %.*s\n", (int)length, pin);
    return real->call[LOGIN](session, user, pin, length);
}

static U encrypt_init(U session, Mechanism *mechanism, U key) {
    appending = 0;
    if (mechanism->type != AES_GCM) return real->call[ENCRYPT_INIT](session, mechanism, key);
    Gcm gcm = *(Gcm *)mechanism->parameter;
    Mechanism changed = {AES_GCM, &gcm, sizeof gcm};
    if (on("overwritten")) {
        if (gcm.iv_length != 12 || memcmp(gcm.iv, (char[12]){0}, 12)) return PARAMETER_INVALID;
        getrandom(gcm.iv, 12, 0);
    } else if ((appending = on("appended"))) {
        if (gcm.iv_length) return PARAMETER_INVALID;
        getrandom(iv, sizeof iv, 0);
        gcm.iv = iv, gcm.iv_length = sizeof iv, gcm.iv_bits = 8 * sizeof iv;
    }
    return real->call[ENCRYPT_INIT](session, &changed, key);
}

static U encrypt_all(U session, void *data, U length, unsigned char *out, U *out_length) {
    U result = real->call[ENCRYPT](session, data, length, out, out_length);
    if (result == 0 && appending) {
        if (out) memcpy(out + *out_length, iv, sizeof iv);
        *out_length += sizeof iv;
    }
    return result;
}

static U decrypt_init(U session, Mechanism *mechanism, U key) {
    if (on("crash")) abort();
    if (on("no-ecb") && mechanism->type == AES_ECB) return MECHANISM_INVALID;
    return real->call[DECRYPT_INIT](session, mechanism, key);
}

U C_GetFunctionList(Table **table) {
    U result = ((Call)dlsym(dlopen(getenv("SHIM_MODULE"), RTLD_NOW), "C_GetFunctionList"))(&real);
    ours = *real;
    ours.call[INITIALIZE] = (Call)initialize;
    ours.call[GET_TOKEN_INFO] = (Call)get_token_info;
    ours.call[LOGIN] = (Call)login;
    ours.call[ENCRYPT_INIT] = (Call)encrypt_init;
    ours.call[ENCRYPT] = (Call)encrypt_all;
    ours.call[DECRYPT_INIT] = (Call)decrypt_init;
    *table = &ours;
    return result;
}
