// Each rank sends rank 0 a request, and gets an answer that repeats the request's random number. So nothing
// that an earlier job left behind can pass for an answer.
#include "rendezvous.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../base/fail.h"
#include "../base/paths.h"
#include "watchdog.h"

enum { PAUSE_MICROSECONDS = 50000, SECONDS_TO_SPEAK = 2 };

typedef struct {
    uint64_t number;
    int32_t rank, count;
    uint32_t job;
    char key[108];
} Request;

typedef struct {
    uint64_t number;
    int64_t accepted;
    RcclId id;
} Answer;

static Request own_request(uint32_t job) {
    Request request = {.rank = ranks.rank, .count = ranks.count, .job = job};
    if (getrandom(&request.number, sizeof request.number, 0) < 0)
        fail(EXIT_BAD_INPUT, "getrandom: %s.", strerror(errno));
    const char *key = getenv("LLMHIP_JOB_KEY") ? getenv("LLMHIP_JOB_KEY") : getenv("SLURM_JOB_ID");
    snprintf(request.key, sizeof request.key, "%s", key ? key : "");
    return request;
}

// Rank 0's side.
typedef struct {
    Request own;
    RcclId id;
    bool *served;
} Host;

static Answer answer_to(const Host *host, const Request *request) {
    bool accepted = request->rank > 0 && request->rank < ranks.count && !host->served[request->rank] &&
                    request->count == ranks.count && request->job == host->own.job &&
                    memcmp(request->key, host->own.key, sizeof request->key) == 0;
    return (Answer){request->number, accepted, accepted ? host->id : (RcclId){{0}}};
}

static bool awaits_anyone(const Host *host, const char *where) {
    for (int rank = 1; rank < ranks.count; rank++) {
        if (host->served[rank]) continue;
        watchdog_still_expect("rank %d at %s", rank, where);
        return true;
    }
    return false;
}

static RcclId id_in(const Answer *answer, const char *where) {
    if (!answer->accepted)
        fail(EXIT_BAD_INPUT,
             "%s: rank 0 there belongs to another job, or already has a rank %d. All ranks need the same "
             "flags, data and LLMHIP_JOB_KEY, and each its own -pr.",
             where, ranks.rank);
    return answer->id;
}

// ---- Over TCP

static struct sockaddr_in address_of(const Meeting *meeting) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)meeting->port)};
    if (inet_pton(AF_INET, meeting->address, &address.sin_addr) != 1 || address.sin_addr.s_addr == INADDR_ANY)
        fail(EXIT_USAGE,
             "-ps \"%s\": -pi tcp needs the IPv4 address of rank 0's machine, such as -ps 10.0.0.5.",
             meeting->address);
    if (meeting->port > UINT16_MAX)
        fail(EXIT_USAGE, "--port %d: must be at most %d.", meeting->port, UINT16_MAX);
    return address;
}

static int open_socket(void) {
    int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0)
        fail(EXIT_BAD_INPUT, "-pi tcp: cannot open a socket: %s. Try -pi fs.", strerror(errno));
    setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return descriptor;
}

static bool send_all(int peer, const void *data, size_t bytes) {
    return send(peer, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}
static bool receive_all(int peer, void *data, size_t bytes) {
    return recv(peer, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

static void serve_tcp(Host *host, struct sockaddr_in address, const char *where) {
    int listener = open_socket();
    if (bind(listener, (struct sockaddr *)&address, sizeof address) != 0 || listen(listener, SOMAXCONN) != 0)
        fail(EXIT_BAD_INPUT,
             "%s: cannot listen there: %s. -ps must be an address of this machine, and --port a free port.",
             where, strerror(errno));
    while (awaits_anyone(host, where)) {
        int peer = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (peer < 0) continue;
        setsockopt(peer, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = SECONDS_TO_SPEAK},
                   sizeof(struct timeval));
        Request request;
        Answer answer = {0};
        if (receive_all(peer, &request, sizeof request)) answer = answer_to(host, &request);
        if (send_all(peer, &answer, sizeof answer) && answer.accepted) host->served[request.rank] = true;
        if (!answer.accepted)
            warn("%s: refused a connection that was not from a rank that this job is waiting for.", where);
        close(peer);
    }
    close(listener);
}

static RcclId ask_over_tcp(const Request *request, struct sockaddr_in address, const char *where) {
    for (;; usleep(PAUSE_MICROSECONDS)) {
        int server = open_socket();
        Answer answer;
        bool answered = connect(server, (struct sockaddr *)&address, sizeof address) == 0 &&
                        send_all(server, request, sizeof *request) &&
                        receive_all(server, &answer, sizeof answer);
        close(server);
        if (answered && answer.number == request->number) return id_in(&answer, where);
    }
}

// ---- Through files. A rank removes both of its files once it has read the answer.

typedef struct {
    char *request, *answer;
} Mailbox;

static Mailbox mailbox_of(const char *folder, int rank) {
    return (Mailbox){format_text("%s/rendezvous_%05d.request", folder, rank),
                     format_text("%s/rendezvous_%05d.answer", folder, rank)};
}

// NFS remembers for up to a minute that a file was not there, unless its folder is opened again.
static void pause_and_refresh(const char *folder) {
    usleep(PAUSE_MICROSECONDS);
    DIR *listing = opendir(folder);
    if (listing) closedir(listing);
}

// A file that is being written is too short, and so is passed over.
static bool read_whole(const char *path, void *data, size_t bytes) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    bool whole = file >= 0 && read(file, data, bytes) == (ssize_t)bytes;
    if (file >= 0) close(file);
    return whole;
}

static void write_whole(const char *path, const void *data, size_t bytes) {
    struct stat status; // one that an earlier job left has the same size, or none
    if (lstat(path, &status) == 0 && (status.st_size == 0 || (size_t)status.st_size == bytes)) unlink(path);
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0 || write(file, data, bytes) != (ssize_t)bytes || close(file) != 0)
        fail_to_write(path, errno);
}

static void serve_files(Host *host, const char *folder) {
    Answer *answers = host_allocate((size_t)ranks.count, sizeof *answers);
    for (; awaits_anyone(host, folder); pause_and_refresh(folder))
        for (int rank = 1; rank < ranks.count; rank++) {
            if (host->served[rank]) continue;
            Mailbox mailbox = mailbox_of(folder, rank);
            Request request;
            if (read_whole(mailbox.request, &request, sizeof request) &&
                request.number != answers[rank].number) {
                answers[rank] = answer_to(host, &request);
                write_whole(mailbox.answer, &answers[rank], sizeof *answers);
            }
            host->served[rank] = answers[rank].accepted && access(mailbox.answer, F_OK) != 0;
            free(mailbox.request);
            free(mailbox.answer);
        }
    free(answers);
}

static RcclId ask_through_files(const Request *request, const char *folder) {
    Mailbox mailbox = mailbox_of(folder, ranks.rank);
    write_whole(mailbox.request, request, sizeof *request);
    Answer answer;
    while (!read_whole(mailbox.answer, &answer, sizeof answer) || answer.number != request->number)
        pause_and_refresh(folder);
    unlink(mailbox.request);
    unlink(mailbox.answer);
    free(mailbox.request);
    free(mailbox.answer);
    return id_in(&answer, folder);
}

// ---- Either way

void rendezvous_check_flags(const Meeting *meeting) {
    if (meeting->kind == MEET_BY_TCP) address_of(meeting);
    if (meeting->kind == MEET_BY_FILES && !*meeting->folder)
        fail(EXIT_USAGE, "-pi fs: needs a folder that all ranks share. Name it with -pf.");
}

void rendezvous(const Meeting *meeting, uint32_t job, RcclId *id) {
    bool by_tcp = meeting->kind == MEET_BY_TCP;
    char *where =
        by_tcp ? format_text("%s:%d", meeting->address, meeting->port) : format_text("%s", meeting->folder);
    if (!by_tcp && !make_folders(where)) fail_to_write(where, errno);
    Request request = own_request(job);
    if (ranks.rank == 0) {
        Host host = {request, *id, host_allocate((size_t)ranks.count, sizeof(bool))};
        by_tcp ? serve_tcp(&host, address_of(meeting), where) : serve_files(&host, where);
        free(host.served);
    } else {
        watchdog_expect("rank 0 at %s", where);
        *id =
            by_tcp ? ask_over_tcp(&request, address_of(meeting), where) : ask_through_files(&request, where);
    }
    free(where);
}
